import com.clickhouse.client.api.Client;
import java.net.URI;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.Timestamp;
import java.time.Instant;
import java.time.ZoneOffset;
import java.time.ZonedDateTime;
import java.util.Arrays;
import java.util.List;
import java.util.Properties;

/** Inserts with the Java client-v2 or with JDBC. ../programs.py describes the arguments. */
public class Main {
    static final String TEXT = "it's \"\u00e9\"\t\\\n";

    /** The client finds a column's value by the name of its getter. */
    public static class Row {
        private final long n;

        Row(String word) { n = Long.parseLong(word); }

        public long getN() { return n; }
        public String getS() { return TEXT; }
        public ZonedDateTime getAt() { return Instant.ofEpochMilli(1767225600123L + n).atZone(ZoneOffset.UTC); }
        public List<String> getTags() { return List.of(TEXT, Long.toString(n)); }
        public String getNote() { return null; }
    }

    public static void main(String[] args) throws Exception {
        String mode = args[0];
        URI url = URI.create(args[1]);
        String[] login = url.getUserInfo().split(":");
        String endpoint = "http://" + url.getHost() + ":" + url.getPort();
        List<String> steps = List.of(args).subList(3, args.length);

        if (mode.startsWith("client")) {
            Client.Builder builder = new Client.Builder()
                .addEndpoint(endpoint)
                .setUsername(login[0])
                .setPassword(login[1])
                .setDefaultDatabase(args[2]);
            if (mode.equals("client+lz4")) {
                builder.compressClientRequest(true);
            }
            runClient(builder, steps);
        } else {
            Properties properties = new Properties();
            properties.setProperty("user", login[0]);
            properties.setProperty("password", login[1]);
            if (mode.equals("jdbc+binary")) {
                properties.setProperty("beta.row_binary_for_simple_insert", "true");
            }
            runJdbc("jdbc:clickhouse:" + endpoint + "/" + args[2], properties, steps);
        }
    }

    static List<Row> rowsOf(String step) {
        return Arrays.stream(step.split(",")).map(Row::new).toList();
    }

    static void runClient(Client.Builder builder, List<String> steps) throws Exception {
        try (Client client = builder.build()) {
            if (!client.ping()) {
                throw new IllegalStateException("the ping failed");
            }
            client.register(Row.class, client.getTableSchema("t"));
            for (String step : steps) {
                if (step.equals("read")) {
                    System.out.println(client.queryAll("SELECT count() FROM t").get(0).getLong(1));
                } else {
                    client.insert("t", rowsOf(step)).get().close();
                }
            }
        }
    }

    static void runJdbc(String url, Properties properties, List<String> steps) throws Exception {
        try (Connection connection = DriverManager.getConnection(url, properties)) {
            if (!connection.isValid(60)) {
                throw new IllegalStateException("the connection is not valid");
            }
            for (String step : steps) {
                if (step.equals("read")) {
                    try (ResultSet result = connection.createStatement().executeQuery("SELECT count() FROM t")) {
                        result.next();
                        System.out.println(result.getLong(1));
                    }
                } else {
                    executeBatch(connection, rowsOf(step));
                }
            }
        }
    }

    static void executeBatch(Connection connection, List<Row> rows) throws Exception {
        String sql = "INSERT INTO t (n, s, at, tags, note) VALUES (?, ?, ?, ?, ?)";
        try (PreparedStatement insert = connection.prepareStatement(sql)) {
            for (Row row : rows) {
                insert.setLong(1, row.getN());
                insert.setString(2, row.getS());
                insert.setTimestamp(3, Timestamp.from(row.getAt().toInstant()));
                insert.setArray(4, connection.createArrayOf("String", row.getTags().toArray()));
                insert.setString(5, row.getNote());
                insert.addBatch();
            }
            insert.executeBatch();
        }
    }
}
