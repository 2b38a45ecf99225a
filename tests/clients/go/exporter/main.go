// Exports with the OpenTelemetry Collector's ClickHouse exporter over HTTP, which makes its own tables.
// ../../programs.py describes the arguments. Each row is a log record, a span and a gauge's data point.
package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/clickhouseexporter"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/config/configoptional"
	"go.opentelemetry.io/collector/exporter"
	"go.opentelemetry.io/collector/exporter/exporterhelper"
	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
)

const text = "it's \"é\"\t\\\n"

func main() {
	mode, url, database, steps := os.Args[1], os.Args[2], os.Args[3], os.Args[4:]
	factory := clickhouseexporter.NewFactory()
	config := factory.CreateDefaultConfig().(*clickhouseexporter.Config)
	config.Endpoint = url
	config.Database = database
	config.JSON = mode == "json"
	// With no queue and no retries, each step is one request and its failure is the program's.
	config.QueueSettings = configoptional.None[exporterhelper.QueueBatchConfig]()
	config.BackOffConfig.Enabled = false
	config.TimeoutSettings.Timeout = time.Minute
	check(config.Validate())

	ctx := context.Background()
	settings := exporter.Settings{
		ID:                component.NewID(factory.Type()),
		TelemetrySettings: componenttest.NewNopTelemetrySettings(),
		BuildInfo:         component.NewDefaultBuildInfo(),
	}
	logs, err := factory.CreateLogs(ctx, settings, config)
	check(err)
	traces, err := factory.CreateTraces(ctx, settings, config)
	check(err)
	metrics, err := factory.CreateMetrics(ctx, settings, config)
	check(err)
	for _, signal := range []component.Component{logs, traces, metrics} {
		check(signal.Start(ctx, componenttest.NewNopHost()))
		defer signal.Shutdown(ctx)
	}

	for _, step := range steps {
		if step == "read" {
			printCounts(url + "/" + database)
			continue
		}
		words := strings.Split(step, ",")
		check(logs.ConsumeLogs(ctx, logsOf(words)))
		check(traces.ConsumeTraces(ctx, tracesOf(words)))
		check(metrics.ConsumeMetrics(ctx, metricsOf(words)))
	}
}

// printCounts reads as a dashboard would, over a connection of its own. The exporter registers the driver.
func printCounts(dsn string) {
	db, err := sql.Open("clickhouse", dsn)
	check(err)
	defer db.Close()
	for _, table := range []string{"otel_logs", "otel_traces", "otel_metrics_gauge"} {
		var count uint64
		check(db.QueryRow("SELECT count() FROM " + table).Scan(&count))
		fmt.Println(count)
	}
}

func logsOf(words []string) plog.Logs {
	logs := plog.NewLogs()
	resource := logs.ResourceLogs().AppendEmpty()
	resource.Resource().Attributes().PutStr("service.name", "shop")
	records := resource.ScopeLogs().AppendEmpty().LogRecords()
	for _, word := range words {
		record := records.AppendEmpty()
		record.SetTimestamp(timeOf(word))
		record.SetEventName("order")
		record.Body().SetStr(word)
		record.Attributes().PutStr("text", text)
	}
	return logs
}

func tracesOf(words []string) ptrace.Traces {
	traces := ptrace.NewTraces()
	spans := traces.ResourceSpans().AppendEmpty().ScopeSpans().AppendEmpty().Spans()
	for _, word := range words {
		span := spans.AppendEmpty()
		span.SetName(word)
		var id pcommon.TraceID
		copy(id[:], word)
		span.SetTraceID(id)
		span.SetStartTimestamp(timeOf(word))
		span.SetEndTimestamp(timeOf(word) + 1000)
		span.Events().AppendEmpty().Attributes().PutStr("text", text)
	}
	return traces
}

func metricsOf(words []string) pmetric.Metrics {
	metrics := pmetric.NewMetrics()
	list := metrics.ResourceMetrics().AppendEmpty().ScopeMetrics().AppendEmpty().Metrics()
	for _, word := range words {
		metric := list.AppendEmpty()
		metric.SetName(word)
		point := metric.SetEmptyGauge().DataPoints().AppendEmpty()
		point.SetTimestamp(timeOf(word))
		point.SetDoubleValue(0.1)
	}
	return metrics
}

func timeOf(word string) pcommon.Timestamp {
	n, err := strconv.ParseUint(word, 10, 64)
	check(err)
	return pcommon.Timestamp(1767225600123456789 + n)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
