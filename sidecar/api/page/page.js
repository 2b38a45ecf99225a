// Polls the status, and draws the whole page from the state and the address whenever either changes.

import { ask } from "./api.js";
import { updateHistory } from "./chart.js";
import { h, render } from "./dom.js";
import { keyOf, moment, nameOf } from "./format.js";
import { updateListing } from "./listing.js";
import { askForToken, loginForm, takeTokenFromAddress } from "./login.js";
import { followReplays, outcomeList } from "./orders.js";
import { overview } from "./overview.js";
import { address, link, state } from "./state.js";
import { tableView } from "./table.js";

const POLL_MS = 1000;

// Only the first look may count the store again, so that a page left open lets ClickHouse sleep.
async function poll() {
  const [askedAt, token] = [performance.now(), sessionStorage.getItem("token")];
  try {
    const status = await ask("GET", "status", { recount: !state.status });
    await updateHistory(status.time);
    state.status = { ...status, tables: [...status.tables, ...status.unbuffered_tables] };
    state.problem = null;
    followReplays(askedAt);
  } catch (error) {
    if (error.status !== 401) state.problem = error;
    else if (token === sessionStorage.getItem("token")) askForToken();
  }
  draw();
}

function health() {
  const { login, problem, status } = state;
  if (login) return { summary: "locked" };
  if (!problem) return status?.health ?? { summary: "connecting" };
  if (problem.status === 503) return { level: "error", summary: "NATS is away" };
  return { level: "error", summary: problem.status ? "refused" : "sidecar is away" };
}

function draw() {
  const { login, problem, status } = state;
  const [{ level, summary }, { table }] = [health(), address()];
  const isOpen = status && !login;
  if (isOpen) updateListing();
  document.title = [summary, table && nameOf(address()), "ingest-sidecar"].filter(Boolean).join(" · ");
  render(document.getElementById("page"), [
    h("header",
      h("img", { src: "icon.svg", alt: "", width: 26, height: 26 }),
      h("h1", "ingest-sidecar"),
      h("span.pill", { id: "health", class: level, "aria-live": "polite" }, summary),
      isOpen && h("span.muted.end", `Updated ${moment(status.time)}`)),
    problem && !login &&
      h("p.banner", { role: "alert" }, `${problem.message}.`, status && " The figures below are the last that were seen."),
    login && loginForm(),
    isOpen && h("main", { key: table ? keyOf(address()) : "", class: problem && "stale" }, table ? tableView() : overview()),
    !login && outcomeList(),
  ]);
}

// Opening a table puts the reader at its name, and leaving it puts them back at its link.
let shown = address();

function navigate() {
  takeTokenFromAddress();
  const left = shown;
  shown = address();
  draw();
  if (keyOf(left) === keyOf(shown)) return;
  if (shown.table) {
    document.getElementById("title")?.focus();
    scrollTo(0, 0);
  } else {
    const href = link({ tenant: left.tenant, table: left.table });
    [...document.links].find((candidate) => candidate.getAttribute("href") === href)?.focus();
  }
}

addEventListener("statechange", draw);
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && address().table && !event.target.value) location.hash = "";
});
takeTokenFromAddress();
draw();
for (;;) {
  if (!state.login) await poll();
  await new Promise((resolve) => setTimeout(resolve, state.login ? POLL_MS / 10 : POLL_MS));
}
