// Inserts with clickhouse-go over HTTP. ../../programs.py describes the arguments.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
)

const text = "it's \"é\"\t\\\n"

type row struct {
	N    uint64    `ch:"n"`
	S    string    `ch:"s"`
	At   time.Time `ch:"at"`
	Tags []string  `ch:"tags"`
	Note *string   `ch:"note"`
}

func main() {
	url, database, steps := os.Args[2], os.Args[3], os.Args[4:]
	method, compression, _ := strings.Cut(os.Args[1], "+")
	dsn := url + "/" + database
	if compression != "" {
		dsn += "?compress=" + compression
	}
	options, err := clickhouse.ParseDSN(dsn)
	check(err)
	conn, err := clickhouse.Open(options)
	check(err)
	defer conn.Close()

	ctx := context.Background()
	check(conn.Ping(ctx))
	for _, step := range steps {
		switch {
		case step == "read":
			var count uint64
			check(conn.QueryRow(ctx, "SELECT count() FROM t").Scan(&count))
			fmt.Println(count)
		case method == "batch":
			sendBatch(ctx, conn, rowsOf(step))
		case method == "exec":
			execValues(ctx, conn, rowsOf(step))
		case method == "async":
			execValues(clickhouse.Context(ctx, clickhouse.WithAsync(false)), conn, rowsOf(step))
		case method == "parameters":
			execParameters(ctx, conn, rowsOf(step))
		default:
			log.Fatalf("unknown mode %q", method)
		}
	}
}

func rowsOf(step string) []row {
	var rows []row
	for _, word := range strings.Split(step, ",") {
		n, err := strconv.ParseUint(word, 10, 64)
		check(err)
		at := time.UnixMilli(1767225600123 + int64(n)).UTC()
		rows = append(rows, row{N: n, S: text, At: at, Tags: []string{text, word}})
	}
	return rows
}

func sendBatch(ctx context.Context, conn clickhouse.Conn, rows []row) {
	batch, err := conn.PrepareBatch(ctx, "INSERT INTO t")
	check(err)
	for _, r := range rows {
		check(batch.AppendStruct(&r))
	}
	check(batch.Send())
}

func execValues(ctx context.Context, conn clickhouse.Conn, rows []row) {
	var tuples []string
	var values []any
	for _, r := range rows {
		tuples = append(tuples, "(?, ?, ?, ?, ?)")
		values = append(values, r.N, r.S, r.At, r.Tags, r.Note)
	}
	check(conn.Exec(ctx, "INSERT INTO t VALUES "+strings.Join(tuples, ", "), values...))
}

// execParameters sends a request for each row, with parameters that the server binds.
func execParameters(ctx context.Context, conn clickhouse.Conn, rows []row) {
	const insert = `INSERT INTO t VALUES
		({n:UInt64}, {s:String}, {at:DateTime64(3, 'UTC')}, {tags:Array(String)}, {note:Nullable(String)})`
	for _, r := range rows {
		check(conn.Exec(ctx, insert,
			clickhouse.Named("n", r.N),
			clickhouse.Named("s", r.S),
			clickhouse.Named("at", r.At),
			clickhouse.Named("tags", r.Tags),
			clickhouse.Named("note", r.Note),
		))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
