// The buttons: how each is drawn, and what it does.

import { explain, isAdmin, post, useAdminKey } from "./api.js";
import { requestDetails } from "./details.js";
import { byId, h, show } from "./dom.js";

const TOAST_MS = 12_000;
const MAX_TOASTS = 3;
const UNFINISHED = ["waiting", "running"];

// None of these waits, and none reports success: the page shows what is true, which a toast would outlast.
const CHANGES = {
  load: { send: (model) => post("admin/load", { model, wait: false }) },
  unload: { send: (model) => post("admin/unload", { model, wait: false }) },
  pause: { send: () => post("admin/pause") },
  resume: { send: () => post("admin/resume") },
  lend: {
    question: (servers) => `The models of ${servers} are unloaded until you reclaim it.`,
    send: () => post("admin/lend"),
  },
  reclaim: { send: () => post("admin/reclaim") },
  "call-off": { send: (id) => post("admin/cancel", { id }) },
  "cancel-request": { question: () => "Its client gets an error.", send: (id) => post("admin/cancel", { id }) },
  "cancel-batch": {
    question: () => "Its results so far are kept, but it cannot be started again.",
    send: (id) => post(`v1/batches/${encodeURIComponent(id)}/cancel`),
  },
};
let followed = null; // the id of the unfinished request whose details are open
let isRefreshing = false;
const pending = new Set();

/** Returns a button. It is never `disabled`, which would take the keyboard's focus away. */
export function button(text, action, subject = "", label = `${text} ${subject}`.trim()) {
  const state = { "aria-label": label, "aria-disabled": pending.has(`${action} ${subject}`) && "true" };
  return h("button", { "data-action": action, "data-subject": subject, ...state }, text);
}

export function requestLink(id, text) {
  return h("button.link", { "data-action": "explain", "data-subject": id, title: `Explain ${id}` }, text);
}

export async function perform(pressed, redraw) {
  const { action, subject = "" } = pressed.dataset;
  const name = `${action} ${subject}`;
  const change = CHANGES[action];
  if (pending.has(name)) return;
  if (change?.question && !confirm(`${pressed.ariaLabel}? ${change.question(subject)}`)) return;
  pending.add(name);
  redraw();
  try {
    if (!change) await openDetails(subject);
    else if (await becomeAdmin()) await change.send(subject);
  } catch (error) {
    toast(error.message);
  } finally {
    pending.delete(name);
    redraw();
  }
}

/** Keeps the open details of a request current, until it has ended or the daemon has forgotten it. */
export async function refreshDetails() {
  const id = followed;
  if (!id || isRefreshing || !byId("details").open) return;
  isRefreshing = true;
  try {
    const request = await explain(id);
    if (followed === id) showDetails(request);
  } catch (error) {
    // After any other failure, the next update asks again.
    if (followed === id && error.status === 404) showForgotten();
  } finally {
    isRefreshing = false;
  }
}

async function becomeAdmin() {
  for (let isRetry = false; !(await isAdmin()); isRetry = true) {
    if (!(await askForAdminKey(isRetry))) return false;
  }
  return true;
}

async function askForAdminKey(isRetry) {
  const dialog = byId("admin");
  const form = dialog.querySelector("form");
  if (dialog.open) return false;
  byId("wrong-key").hidden = !isRetry;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const isGiven = dialog.returnValue === "use";
  if (isGiven) useAdminKey(form.elements.key.value.trim());
  form.reset();
  return isGiven;
}

async function openDetails(id) {
  showDetails(await explain(id));
  byId("details").showModal();
}

function showDetails(request) {
  followed = UNFINISHED.includes(request.outcome) ? request.id : null;
  show(byId("details-body"), requestDetails(request));
  byId("details-title").textContent = request.id;
}

function showForgotten() {
  followed = null;
  const text = "llamasup no longer knows this request. If the daemon was killed meanwhile, the request ended with it.";
  show(byId("details-body"), h("p.notice.warn", text));
}

function toast(text) {
  const toasts = byId("toasts");
  const note = h("p.notice.bad", text);
  toasts.append(note);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild.remove();
  setTimeout(() => note.remove(), TOAST_MS);
}
