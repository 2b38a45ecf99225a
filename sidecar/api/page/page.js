// Asks for the token if one is needed, then polls the status and draws it.

import { ask } from "./api.js";
import { updateHistory } from "./chart.js";
import { $, write, writePill } from "./dom.js";
import { moment } from "./format.js";
import { drawOverview } from "./overview.js";
import { drawPanel } from "./panel.js";
import { drawTables } from "./tables.js";

const POLL_MS = 1000;

const main = document.querySelector("main");

function showHealth(level, summary) {
  writePill($("health"), level, summary);
  document.title = `${summary} · ingest-sidecar`;
}

function login() {
  const refused = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  write($("login-note"), refused ? "That token was refused." : "Enter server.ops_token. It is kept in this tab only.");
  showHealth("", "locked");
  main.hidden = $("problem").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

$("login").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("token").value = "";
  $("login").hidden = true;
  await poll(true);
  if (!main.hidden && $("dlq").hidden) $("search").focus();
};

// Only the first look may count the store again, so that a page left open lets ClickHouse sleep.
async function poll(recount) {
  let status;
  try {
    status = await ask("GET", "status", { recount });
    status.tables.push(...status.unbuffered_tables);
    await updateHistory(status.time);
  } catch (error) {
    if (error.status === 401) return login();
    showHealth("error", error.status === 503 ? "NATS is away" : error.status ? "refused" : "sidecar is away");
    write($("problem"), `${error.message}.${main.hidden ? "" : " The figures below are the last that were seen."}`);
    status = null;
  }
  setTimeout(poll, POLL_MS, false);
  $("problem").hidden = Boolean(status);
  main.className = status ? "" : "stale";
  if (!status) return;
  main.hidden = false;
  showHealth(status.health.level, status.health.summary);
  write($("updated"), `Updated ${moment(status.time)}`);
  drawOverview(status);
  drawTables(status);
  drawPanel(status.tables);
}

// A link can carry the token in its fragment, which a browser sends to no server.
function takeTokenFromAddress() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return;
  sessionStorage.setItem("token", decodeURIComponent(token));
  history.replaceState(null, "", location.pathname);
  if (!$("login").hidden) location.reload();
}

addEventListener("hashchange", takeTokenFromAddress);
takeTokenFromAddress();
poll(true);
