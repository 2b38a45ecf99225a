openapi: 3.1.0
info:
  title: ingest-sidecar
  version: 0.3.0
  description: Two ports. Each operation is tagged with its port, and each path names its server.
  license: {name: Apache-2.0, identifier: Apache-2.0}
tags:
  - {name: ingest, description: The port at server.listen.}
  - {name: ops, description: The port at server.ops_listen.}
servers:
  - &ops {url: "http://127.0.0.1:9124", description: The ops port}
security: [{opsToken: []}]

paths:
  /v1/ingest:
    servers: &ingest [{url: "http://127.0.0.1:8124", description: The ingest port}]
    parameters:
      - {name: table, in: query, required: true, schema: {type: string}, description: name or db.name}
    post: &rows
      tags: [ingest]
      summary: Check rows against their table, and store them
      security: [{}, {tenantKey: []}, {tenantPassword: []}]
      parameters:
        - {name: token, in: query, schema: {type: string}, description: A key or a JWT for senders that can set no header}
        - {name: ignore_parameters, in: query, schema: {type: boolean}, description: Allow unknown parameters}
        - {name: wait, in: query, schema: {type: boolean}, description: Answer once ClickHouse has the rows}
        - {name: read_as, in: query, schema: {type: string}, description: "Have ClickHouse read the body, unchecked, as in `(a, b) FORMAT CSV`"}
        - {name: date_order, in: query, schema: {enum: [dmy, mdy]}}
        - {name: epoch, in: query, schema: {enum: [s, ms, us, ns, days]}}
        - {name: truncate_times, in: query, schema: {type: boolean}}
        - {name: decimal, in: query, schema: {enum: [point, comma]}}
        - {name: delimiter, in: query, schema: {enum: [comma, semicolon, tab, pipe]}}
        - {name: backslash, in: query, schema: {enum: [text, escape]}}
        - {name: charset, in: query, schema: {type: string}}
        - {name: ignore_unknown, in: query, schema: {type: boolean}}
        - {name: X-Tenant-ID, in: header, schema: {type: string}, description: A tenant that has no keys}
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: Makes a retry safe}
        - {name: X-Sidecar-Receipt, in: header, schema: {type: boolean}, description: Asks for a receipt}
        - {name: Content-Encoding, in: header, schema: {type: string}, description: "Such as gzip, zstd or lz4"}
      requestBody:
        required: true
        content:
          application/json: {schema: {oneOf: [{type: object}, {type: array, items: {type: object}}]}}
          application/x-ndjson: {schema: {type: string}}
          text/csv: {schema: {type: string}}
          text/tab-separated-values: {schema: {type: string}}
      responses:
        "200":
          description: Every row is stored
          headers:
            Idempotent-Replayed: {schema: {const: "true"}, description: An earlier request stored them}
          content: &stored {application/json: {schema: {$ref: "#/components/schemas/Stored"}}}
        "202": {description: "With wait: stored, but not delivered in time", content: *stored}
        4XX: &refused {$ref: "#/components/responses/Refused"}
        "503": &away {$ref: "#/components/responses/Away"}
  /v1/ingest/{table}:
    servers: *ingest
    parameters:
      - {name: table, in: path, required: true, schema: {type: string}, description: name or db.name}
    post: *rows
  /v1/receipt:
    servers: *ingest
    get:
      tags: [ingest]
      summary: What became of the rows that a receipt stands for
      security: [{}, {tenantKey: []}, {tenantPassword: []}]
      parameters:
        - {name: table, in: query, required: true, schema: {type: string}}
        - {name: id, in: query, required: true, schema: {type: string}, description: The receipt}
      responses:
        "200": {description: ClickHouse has taken or refused each row, content: *stored}
        "202":
          description: The rows are waiting, or parked
          content:
            application/json:
              schema: {type: object, properties: {delivered: {const: false}, parked: {const: true}}}
        4XX: *refused
        "503": *away
  /ping:
    servers: *ingest
    get:
      tags: [ingest]
      summary: ClickHouse's ping
      security: []
      responses:
        "200": {description: Ok.}
        "503": {description: Rows cannot be stored}
  /:
    get:
      tags: [ops, ingest]
      servers: [*ops, {url: "http://127.0.0.1:8124", description: The ingest port}]
      summary: On the ops port the status page; on the ingest port ClickHouse's HTTP protocol
      security: []
      responses:
        default: {description: "The page, or what ClickHouse would answer"}
    post:
      tags: [ingest]
      servers: *ingest
      summary: ClickHouse's HTTP protocol, with its logins and parameters
      security: []
      parameters:
        - {name: query, in: query, schema: {type: string}}
      requestBody: {content: {"*/*": {}}}
      responses:
        default:
          description: What ClickHouse would answer
          headers:
            X-Sidecar-Buffered: {schema: {const: "1"}, description: The insert was queued}

  /livez:
    get:
      tags: [ops]
      summary: Whether the process answers
      security: []
      responses:
        "200": {description: It does}
  /readyz:
    get:
      tags: [ops]
      summary: Whether rows can be stored; never depends on ClickHouse
      security: []
      responses:
        "200": {description: They can}
        "503": {description: "NATS is away, or the sidecar is stopping"}
  /metrics:
    get:
      tags: [ops]
      summary: Metrics for Prometheus
      security: []
      responses:
        "200": {description: "Prometheus's text format, or OpenMetrics"}

  /v1/ops/status:
    get:
      tags: [ops]
      summary: Every table of the namespace, and whether ClickHouse answers
      parameters:
        - name: recount
          in: query
          schema: {type: boolean, default: true}
          description: Count the store's dead letters again if the last count is a minute old. This can wake ClickHouse
      responses:
        "200":
          description: The tables
          content:
            application/json:
              schema:
                type: object
                required: [time, health, servers, tables]
                properties:
                  time: {type: string, format: date-time}
                  health:
                    type: object
                    properties: {level: &level {enum: [ok, warning, error]}, summary: {type: string}}
                  servers: {type: array, items: {$ref: "#/components/schemas/Server"}}
                  tables: &lanes {type: array, items: {$ref: "#/components/schemas/Lane"}}
                  unbuffered_tables:
                    <<: *lanes
                    description: Tables that have never stored a row, and whose requests this sidecar has lately refused
                  unprotected:
                    type: array
                    description: Inserts that this sidecar has passed through in the last ten minutes
                    items:
                      type: object
                      properties:
                        tenant: {type: string}
                        table: {type: string}
                        reason: {type: string}
                        remedy: {type: string}
                        last_at: {type: number, description: Unix time}
        4XX: *refused
        "503": *away
  /v1/ops/history:
    get:
      tags: [ops]
      summary: The backlog over the last 30 minutes, as this sidecar saw it
      responses:
        "200":
          description: A figure for each of `times`. A table for which no rows waited is left out
          content:
            application/json:
              schema:
                type: object
                required: [step_seconds, times, tables]
                properties:
                  step_seconds: {type: number}
                  times: {type: array, items: {type: number}, description: Unix times. There is a gap where NATS was away}
                  tables:
                    type: array
                    items:
                      type: object
                      properties:
                        tenant: {type: string}
                        table: {type: string}
                        backlog_rows: {type: array, items: {type: integer}}
                        parked_rows: {type: array, items: {type: integer}}
        4XX: *refused
        "503": *away
  /v1/ops/plugins:
    get:
      tags: [ops]
      summary: The plugins that are installed
      responses:
        "200":
          description: The plugins
          content:
            application/json:
              schema:
                type: object
                required: [plugins]
                properties:
                  plugins: {type: array, items: {$ref: "#/components/schemas/Plugin"}}
        4XX: *refused
        "503": *away
  /v1/ops/check:
    get:
      tags: [ops]
      summary: Check NATS, ClickHouse, grants and deduplication under the settings in force
      parameters:
        - &tenant {name: tenant, in: query, schema: {type: string, default: default}}
        - {name: table, in: query, schema: {type: array, items: {type: string}}}
      responses:
        "200":
          description: The findings
          content: {application/json: {schema: {$ref: "#/components/schemas/Check"}}}
        4XX: *refused
  /v1/ops/reload:
    post:
      tags: [ops]
      summary: Read the settings again
      parameters:
        - &dryRun {name: dry_run, in: query, schema: {type: boolean}, description: Change nothing}
      responses:
        "200":
          description: The settings were, or would be, adopted
          content: &reload {application/json: {schema: {$ref: "#/components/schemas/Reload"}}}
        "422": {description: "They are refused, and nothing has changed", content: *reload}
        4XX: *refused
        "503": *away
  /v1/ops/pause:
    post:
      tags: [ops]
      summary: Stop a table's delivery, durably; confirmed once no insert is under way
      parameters: &order
        - *tenant
        - {name: table, in: query, required: true, schema: {type: string}}
      responses: &ordered
        "200":
          description: Confirmed
          content: &confirmation {application/json: {schema: {$ref: "#/components/schemas/Order"}}}
        "202": {description: "Stored, but not confirmed within 30 seconds", content: *confirmation}
        4XX: *refused
        "503": *away
  /v1/ops/resume:
    post:
      tags: [ops]
      summary: End a pause, or make a failing table try again now
      parameters: *order
      responses: *ordered
  /v1/ops/skip:
    post:
      tags: [ops]
      summary: Send the batch that a table is stuck on to the dead letters
      parameters: *order
      responses: *ordered
  /v1/ops/acknowledge:
    post:
      tags: [ops]
      summary: Take note that a table has lost rows, which ends the alert
      parameters: *order
      responses: *ordered
  /v1/ops/flush:
    post:
      tags: [ops]
      summary: Wait until the rows that a table has taken so far are delivered, and read its columns anew
      parameters:
        - *tenant
        - {name: table, in: query, required: true, schema: {type: string}}
        - &timeout {name: timeout, in: query, schema: {type: number, default: 30, minimum: 0, maximum: 600}, description: Seconds}
      responses:
        "200":
          description: Each is in the table or among the dead letters
          content: &flush
            application/json:
              schema:
                type: object
                required: [tenant, table, flushed, dead_lettered]
                properties:
                  tenant: {type: string}
                  table: {type: string}
                  flushed: {type: boolean}
                  dead_lettered: {type: integer, description: The table's rows that became dead letters during the wait}
                  held: {type: string, description: What is not delivered}
                  remedy: {type: string}
        "202": {description: "The table is paused, or time ran out", content: *flush}
        4XX: *refused
        "503": *away
  /v1/ops/retire:
    post:
      tags: [ops]
      summary: Remove a table's empty buffer now
      parameters: *order
      responses: *ordered
  /v1/ops/drain:
    post:
      tags: [ops]
      summary: Wait until NATS holds no row
      parameters:
        - *timeout
      responses:
        "200":
          description: Nothing is held
          content: &drain
            application/json:
              schema:
                type: object
                required: [drained, tables]
                properties: {drained: {type: boolean}, tables: *lanes}
        "202": {description: These tables still hold rows, content: *drain}
        4XX: *refused
        "503": *away

  /v1/ops/dlq:
    parameters: &filters
      - *tenant
      - {name: table, in: query, schema: {type: string}}
      - {name: reason, in: query, schema: {$ref: "#/components/schemas/Reason"}}
      - {name: code, in: query, schema: {type: integer}, description: ClickHouse's error code}
      - {name: since, in: query, schema: &time {type: string, format: date-time}, description: Failed then or later}
      - {name: until, in: query, schema: *time, description: Failed before then}
      - {name: id, in: query, schema: {type: array, items: {type: string}}}
      - {name: group, in: query, schema: {type: string}, description: "A cause or a sender, from stats"}
      - {name: search, in: query, schema: {type: string, minLength: 1, maxLength: 1000}, description: "Text in the payload, the error or the id"}
    get:
      tags: [ops]
      summary: A page of dead letters, by table and then from the oldest
      parameters:
        - {name: limit, in: query, schema: {type: integer, default: 100, maximum: 10000}}
        - {name: next, in: query, schema: {type: string}, description: From the page before}
      responses:
        "200":
          description: The page
          content:
            application/json:
              schema:
                type: object
                required: [dead_letters, next]
                properties:
                  dead_letters: {type: array, items: {$ref: "#/components/schemas/DeadLetter"}}
                  next: {type: [string, "null"]}
                  warning: &warning {type: string, description: "The store did not answer, so this is incomplete"}
        4XX: *refused
        "503": *away
  /v1/ops/dlq/stats:
    parameters: *filters
    get:
      tags: [ops]
      summary: Count the rows of dead letters
      parameters:
        - {name: by, in: query, schema: {enum: [table, cause, sender], default: table}}
        - {name: limit, in: query, schema: {type: integer, default: 100, maximum: 10000}, description: The most groups}
      responses:
        "200":
          description: The counts
          content:
            application/json:
              schema:
                type: object
                required: [total, tables]
                properties:
                  total: {type: integer}
                  tables: &counts {type: object, additionalProperties: {type: integer}, description: Rows by db.name}
                  groups: {type: array, items: {$ref: "#/components/schemas/Group"}, description: The largest first}
                  more_groups: {type: integer, description: Those beyond the limit}
                  warning: *warning
        4XX: *refused
        "503": *away
  /v1/ops/dlq/replay:
    parameters: *filters
    post:
      tags: [ops]
      summary: Send dead letters to their tables again
      parameters:
        - *dryRun
        - {name: rename, in: query, schema: {type: array, items: {type: string}}, description: OLD=NEW}
        - {name: drop, in: query, schema: {type: array, items: {type: string}}, description: A column to leave out}
      responses:
        "200":
          description: The replay goes on by itself, and shows in status
          content:
            application/json:
              schema:
                type: object
                required: [queued, tables]
                properties:
                  queued: {type: integer}
                  would_queue: {type: integer}
                  replay: {type: [string, "null"], description: Its id in each table's finished_replays}
                  tables: *counts
                  warning: *warning
        4XX: *refused
        "503": *away
  /v1/ops/dlq/purge:
    parameters: *filters
    post:
      tags: [ops]
      summary: Delete dead letters for good
      parameters:
        - *dryRun
        - {name: all, in: query, schema: {type: boolean}, description: Needed if no filter is given}
        - {name: at_most, in: query, schema: {type: integer}, description: "If more rows match, none is deleted and the answer is 409"}
      responses:
        "200":
          description: They are gone
          content:
            application/json:
              schema:
                type: object
                required: [purged, tables]
                properties: {purged: {type: integer}, would_purge: {type: integer}, tables: *counts, warning: *warning}
        4XX: *refused
        "503": *away

components:
  securitySchemes:
    tenantKey: {type: http, scheme: bearer, description: "One of a tenant's keys or, on /v1/ingest, a JWT"}
    tenantPassword: {type: http, scheme: basic, description: The same as the password of any user}
    opsToken: {type: http, scheme: bearer, description: "server.ops_token, or else the file ops-token in server.data_dir"}
  responses:
    Refused:
      description: Nothing was stored or changed
      content: &error {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    Away:
      description: A buffer is full, or NATS is away
      headers:
        Retry-After: {schema: {type: integer}}
      content: *error
  schemas:
    Error:
      type: object
      required: [error]
      properties:
        error: {type: string, description: The cause and the remedy}
        maybe_stored: {type: boolean, description: "On the ingest port: false if it is certain that no row was stored"}
        errors: &rowErrors {type: array, maxItems: 100, items: {$ref: "#/components/schemas/RowError"}}
    RowError:
      type: object
      required: [row, error]
      properties:
        row: {type: integer, minimum: 1}
        error: {type: string}
        column: &text {type: [string, "null"]}
        value: *text
        expected: *text
    Stored:
      type: object
      required: [accepted, dead_lettered, errors]
      properties:
        accepted: {type: integer}
        dead_lettered: {type: integer}
        errors: *rowErrors
        delivered: {const: false}
        deduplicated: {type: [integer, "null"], description: "From /v1/receipt only: the accepted rows that dedupe dropped, or null if that is no longer known"}
        receipt: {type: string, description: For /v1/receipt}
        warning: {type: string, description: Names the columns whose times lost digits of their second}
    Lane:
      type: object
      required: [tenant, table, state, backlog_rows, backlog_bytes, oldest_seconds, dead_letters, last_error]
      properties:
        tenant: {type: string}
        table: {type: string, description: db.name}
        state: {enum: [ok, backoff, parked, paused, lost]}
        backlog_rows: {type: integer}
        backlog_bytes: {type: integer, description: "As stored, so compressed"}
        oldest_seconds: {type: number}
        dead_letters: {type: integer, description: "Rows not yet replayed or purged, parked ones included"}
        dead_letters_stale: {type: boolean, description: "Their store does not answer, so its last count is used"}
        dead_letters_counted_at: {type: [number, "null"], description: "The Unix time of that count. If null, its letters are left out"}
        parked_rows: {type: integer}
        parked_since: {type: [number, "null"], description: Unix time}
        parked_oldest_seconds: {type: number, description: How long ago the first parked row came in}
        parked_rows_return: {type: boolean, description: They need no replay}
        full: {type: boolean, description: Its writers are being refused for lack of room}
        last_error: *text
        remedy: *text
        scope: {enum: [table, server, null]}
        kind: {enum: [server, table, view, too_big, row, statement, null]}
        code: {type: [integer, "null"]}
        failing_seconds: {type: number}
        failing_since: {type: [number, "null"], description: Unix time}
        next_retry_at: {type: [number, "null"], description: Unix time. It is in the past while a retry is under way}
        paused_since: {type: [number, "null"], description: Unix time}
        queue_fill: {type: number, description: "What it holds over what it may hold. At 1, inserts get 503"}
        dead_letter_fill: {type: number}
        delivered_total: {type: integer}
        dead_lettered_total: {type: integer}
        retries_total: {type: integer}
        stuck: {enum: [unavailable, refused, stalled, null], description: "What holds it up, if not ClickHouse"}
        loss: {type: [string, "null"], description: "What NATS last lost of it, until that is acknowledged"}
        refused_total: {type: integer, description: Requests that this sidecar has refused since it started}
        last_refusal: {type: [string, "null"], description: "The status and error of the last, for ten minutes"}
        deduplicated_total: {type: integer, description: Rows that were dropped as repeats}
        waits_for: {type: [string, "null"], description: The shared resource that it has been waiting for}
        dedupe_warning: {type: [string, "null"], description: Why repeats may have landed all the same}
        lost_rows_total: {type: integer, description: As far as they could be counted}
        replay:
          type: [object, "null"]
          properties: {done: {type: integer}, total: {type: integer}, error: *text}
        finished_replays:
          type: array
          description: The last ten, newest first
          items:
            type: object
            properties:
              id: {type: string}
              delivered: {type: integer}
              failed_again: {type: integer}
              deduplicated: {type: integer, description: Dropped by dedupe}
              finished_at: {type: number, description: Unix time}
              error: *text
        server: {type: string, description: Equal for tables on the same ClickHouse}
        worker: {type: [string, "null"], description: The sidecar that delivers it}
        condition: {type: string, description: "From status only: the word that `sidecar status` shows"}
        level: *level
        notes:
          type: array
          description: "From status only: what an operator should know, in words that may change"
          items: {type: object, properties: {label: {type: string}, text: {type: string}}}
        held: {type: string, description: "From drain only: what keeps it from being drained"}
    Server:
      type: object
      description: One ClickHouse replica under one login
      required: [url, tenants, state, since, error]
      properties:
        url: {type: string}
        server: {type: string, description: As in a table}
        tenants: {type: array, items: {type: string}}
        state: {enum: [ok, down, login_refused, idle, unknown]}
        since: {type: string, format: date-time, description: When the sidecar first found it in this state}
        error: *text
        remedy: *text
        seen_by: {type: [string, "null"], description: Set if it fails only for this other sidecar}
    Plugin:
      type: object
      required: [name, version, enabled, hooks]
      properties:
        name: {type: string}
        version: {type: string}
        enabled: {type: boolean}
        hooks: {type: array, items: {type: string}}
        error: *text
    Check:
      type: object
      required: [ok, findings]
      properties:
        ok: {type: boolean, description: No finding is an error}
        findings:
          type: array
          items:
            type: object
            properties:
              severity: {enum: [ok, warning, error]}
              subject: {type: string}
              message: {type: string}
              remedy: {type: string}
    Reload:
      type: object
      required: [adopted, valid, findings]
      properties:
        adopted: {type: boolean, description: False in a dry run}
        valid: {type: boolean}
        findings:
          type: array
          items:
            type: object
            properties:
              severity: {enum: [info, warning, error]}
              message: {type: string}
    Order:
      type: object
      required: [tenant, table, confirmed]
      properties:
        tenant: {type: string}
        table: {type: string}
        confirmed: {type: boolean}
    Reason:
      enum: [bad_row, invalid, bad_statement, mostly_bad, in_doubt, schema_changed, skipped, parked]
    Group:
      type: object
      description: A cause has table, reason, code, problem and column. A sender has address, user_agent and login
      required: [group, rows, first_failed_at, last_failed_at, example]
      properties:
        group: {type: string}
        rows: {type: integer}
        table: {type: string}
        reason: {$ref: "#/components/schemas/Reason"}
        code: {type: integer}
        problem: {type: string}
        column: {type: string}
        address: {type: string}
        user_agent: {type: string}
        login: {type: string}
        first_failed_at: *time
        last_failed_at: *time
        example:
          type: object
          properties:
            id: {type: string}
            table: {type: string}
            error: {type: string}
            format: {type: string}
            payload: {type: string}
    DeadLetter:
      type: object
      required: [id, table, reason, code, error, payload]
      properties:
        id: {type: string, description: Kept by a row that is replayed and fails again}
        tenant: {type: string}
        table: {type: string}
        reason: {$ref: "#/components/schemas/Reason"}
        code: {type: integer, description: "ClickHouse's, or 0"}
        error: {type: string}
        rows: {type: integer}
        in_doubt: {type: boolean, description: The table may have these rows already}
        received_at: *time
        failed_at: *time
        sidecar: {type: string, description: The one that took the rows in}
        cause: {type: string, description: The id of its group}
        column: {type: string, description: "The one that its error blames, if any"}
        sender:
          type: object
          properties:
            address: {type: string}
            user_agent: {type: string}
            login: {type: string}
            request_id: {type: string}
        format: {type: string}
        columns: {type: string, description: "The insert's column list, as SQL"}
        settings: {type: object, additionalProperties: {type: string}}
        header: {type: string, description: What precedes the rows once in an insert}
        header_base64: &exact {type: string, contentEncoding: base64, description: Given if it is not UTF-8}
        payload: {type: string}
        payload_base64: *exact
