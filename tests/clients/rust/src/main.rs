//! Inserts with the official Rust client. ../../programs.py describes the arguments.

use clickhouse::{Client, Row};
use serde::Serialize;

const TEXT: &str = "it's \"é\"\t\\\n";

#[derive(Row, Serialize)]
struct Event {
    n: u64,
    s: String,
    at: i64,
    tags: Vec<String>,
    note: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().collect();
    let (login, address) = args[2].trim_start_matches("http://").split_once('@').ok_or("no login")?;
    let (user, password) = login.split_once(':').ok_or("no password")?;
    let client = Client::default()
        .with_url(format!("http://{address}"))
        .with_user(user)
        .with_password(password)
        .with_database(&args[3])
        .with_validation(args[1] != "unvalidated");

    for step in &args[4..] {
        if step == "read" {
            println!("{}", client.query("SELECT count() FROM t").fetch_one::<u64>().await?);
            continue;
        }
        let mut insert = client.insert::<Event>("t").await?;
        for word in step.split(',') {
            let n: u64 = word.parse()?;
            let event = Event {
                n,
                s: TEXT.into(),
                at: 1767225600123 + n as i64,
                tags: vec![TEXT.into(), word.into()],
                note: None,
            };
            insert.write(&event).await?;
        }
        insert.end().await?;
    }
    Ok(())
}
