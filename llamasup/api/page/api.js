// Talks to the daemon: one stream of state, and the calls behind the buttons.

const PARTS = ["pools", "requests", "timeline", "usage", "log", "status"];
const RETRY_MS = 1500;
const SILENCE_MS = 10_000; // a status comes every second, so this much silence is a dead connection

// Relative, for a proxy that serves us under a path; and without any password in the address, which fetch refuses.
const url = (path) => new URL(path, location.origin + location.pathname);

let adminKey = null;

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useAdminKey(key) {
  adminKey = key;
}

export function explain(name) {
  return call(`admin/explain?${new URLSearchParams({ name })}`, { signal: AbortSignal.timeout(SILENCE_MS) });
}

export async function isAdmin() {
  return (await call("admin/rights", { headers: keyHeader() })).admin;
}

export function post(path, fields = {}) {
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  return call(path, { method: "POST", headers, body: JSON.stringify(fields) });
}

const keyHeader = () => (adminKey ? { "x-api-key": adminKey } : {});

async function call(path, options) {
  return (await reach(path, options)).json();
}

async function reach(path, options) {
  const reply = await fetch(url(path), options).catch(() => {
    throw new Refused(0, "llamasup does not answer.");
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refused(reply.status, body?.error?.message ?? `The server answered ${reply.status}.`);
}

/**
 * Calls `onPart(name, data)` for as long as the page is open, and `onLost(why)` while the daemon is out of reach. A
 * hidden tab gets no parts, so it costs the daemon nothing, and `onHidden()` is called when they stop.
 */
export function follow(onPart, onLost, onHidden) {
  let source = null;
  let timer = null;

  function stop() {
    source?.close();
    clearTimeout(timer);
  }

  function after(ms, then) {
    clearTimeout(timer);
    timer = setTimeout(then, ms);
  }

  async function lose() {
    const lost = source;
    stop();
    const why = await whyRefused();
    if (source !== lost) return;
    onLost(why);
    after(RETRY_MS, connect);
  }

  function connect() {
    stop();
    source = null;
    if (document.hidden) {
      onHidden();
      return;
    }
    source = new EventSource(url("admin/live"));
    source.onerror = lose;
    for (const part of PARTS) {
      source.addEventListener(part, (event) => {
        after(SILENCE_MS, lose);
        onPart(part, JSON.parse(event.data));
      });
    }
    after(SILENCE_MS, lose);
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}

/** An EventSource does not say why it failed, so this asks again. */
async function whyRefused() {
  try {
    const reply = await reach("admin/live", { signal: AbortSignal.timeout(RETRY_MS) });
    await reply.body.cancel();
    return "The connection was lost.";
  } catch (error) {
    return error.status === 401 ? "Your key is no longer accepted. Reload the page to give another." : error.message;
  }
}
