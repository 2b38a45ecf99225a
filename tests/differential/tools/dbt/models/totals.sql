{{ config(materialized='table', order_by='customer') }}

SELECT customer, sum(amount) AS amount FROM {{ ref('orders') }} GROUP BY customer
