// The ops token: the form that asks for it, and the link that carries it.

import { h } from "./dom.js";
import { changed, state } from "./state.js";

// A browser will not send these in a header, and the sidecar takes no longer one.
const UNUSABLE = /[\0-\x1f\x7f]|^.{2000}/;

function useToken(token) {
  if (UNUSABLE.test(token)) {
    sessionStorage.removeItem("token");
    state.login = "That token has a control character, or is too long. Copy it again.";
  } else {
    sessionStorage.setItem("token", token);
    state.login = null;
  }
  changed();
}

export function askForToken() {
  const wasRefused = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  state.login = wasRefused ? "That token was refused." : "Enter server.ops_token. It is kept in this tab only.";
}

// A link can carry the token in its fragment, which a browser sends to no server.
export function takeTokenFromAddress() {
  const given = location.hash.match(/^#token=(.+)/)?.[1];
  if (!given) return;
  history.replaceState(null, "", location.pathname);
  useToken(new URLSearchParams(`token=${given.replaceAll("+", "%2B").replaceAll("&", "%26")}`).get("token"));
}

export function loginForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    const token = event.target.token.value.trim();
    event.target.reset();
    useToken(token);
  };
  return h("form.card", { id: "login", onsubmit },
    h("h2", h("label", { for: "token" }, "Ops token")),
    h("p.muted", state.login),
    h("div.bar",
      h("input", { id: "token", type: "password", autocomplete: "off", required: "", autofocus: "" }),
      h("button.primary", "Open")));
}
