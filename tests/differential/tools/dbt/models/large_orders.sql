{{ config(materialized='incremental', unique_key='id', order_by='id') }}

SELECT * FROM {{ ref('orders') }} WHERE amount > 20
