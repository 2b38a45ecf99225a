// Requests to /v1/ops.

const POLL_TIMEOUT_MS = 10000;
const TIMEOUT_MS = 120000;

// Throws an error whose message can be shown, with the reply's `status` if there was one.
export async function ask(method, route, query = {}) {
  const token = sessionStorage.getItem("token");
  // A header's characters are its bytes.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined && value !== ""));
  let reply, body;
  try {
    const signal = AbortSignal.timeout(["status", "history"].includes(route) ? POLL_TIMEOUT_MS : TIMEOUT_MS);
    reply = await fetch(`v1/ops/${route}?${parameters}`, { method, headers, signal });
    body = await reply.json();
  } catch {
    throw new Error("The sidecar is not answering");
  }
  if (!reply.ok) throw Object.assign(new Error(body.error), { status: reply.status });
  return body;
}
