shop:
  target: test
  outputs:
    test:
      type: clickhouse
      driver: http
      host: 127.0.0.1
      port: "{{ env_var('PORT') | int }}"
      schema: "{{ env_var('DATABASE') }}"
