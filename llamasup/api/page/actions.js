// The buttons: how each is drawn, and what it does.

import { explain, post, useAdminKey } from "./api.js";
import { requestDetails } from "./details.js";
import { byId, h, show } from "./dom.js";

const TOAST_MS = 8000;
const MAX_TOASTS = 3;

const CHANGES = {
  load: { send: (model) => post("admin/load", { model }), done: (model) => `${model} is loaded.` },
  unload: { send: (model) => post("admin/unload", { model }), done: (model) => `${model} is unloaded.` },
  pause: { send: () => post("admin/pause"), done: () => "Background work is paused until you resume it." },
  resume: { send: () => post("admin/resume"), done: () => "The pause by hand is over." },
  reclaim: { send: () => post("admin/reclaim"), done: () => "The GPU is back." },
  cancel: {
    question: (id) => `Cancel ${id}? Its results so far are kept, but it cannot be started again.`,
    send: (id) => post(`v1/batches/${encodeURIComponent(id)}/cancel`),
    done: (id) => `${id} is cancelled.`,
  },
};
const pending = new Set();

/** It is never `disabled`, which would take the keyboard's focus away. */
export function button(text, action, subject = "", label = `${text} ${subject}`.trim()) {
  const state = { "aria-label": label, "aria-disabled": pending.has(`${action} ${subject}`) && "true" };
  return h("button", { "data-action": action, "data-subject": subject, ...state }, text);
}

export function requestLink(id, text) {
  return h("button.link", { "data-action": "explain", "data-subject": id, title: `Explain ${id}` }, text);
}

export async function perform(action, subject, redraw) {
  const name = `${action} ${subject}`;
  const change = CHANGES[action];
  if (pending.has(name) || (change?.question && !confirm(change.question(subject)))) return;
  pending.add(name);
  redraw();
  try {
    if (change) toast(await sendAsAdmin(change, subject), "good");
    else await openDetails(subject);
  } catch (error) {
    toast(error.message, "bad");
  } finally {
    pending.delete(name);
    redraw();
  }
}

async function sendAsAdmin(change, subject) {
  try {
    await change.send(subject);
  } catch (error) {
    const wantsKey = error.status === 403 && error.message.includes("admin_keys_file");
    if (!wantsKey || !(await askForAdminKey())) throw error;
    await change.send(subject);
  }
  return change.done(subject);
}

async function askForAdminKey() {
  const dialog = byId("admin");
  const form = dialog.querySelector("form");
  if (dialog.open) return false;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const isGiven = dialog.returnValue === "use";
  if (isGiven) useAdminKey(form.elements.key.value.trim());
  form.reset();
  return isGiven;
}

async function openDetails(id) {
  show(byId("details-body"), requestDetails(await explain(id)));
  byId("details-title").textContent = id;
  byId("details").showModal();
}

function toast(text, tone) {
  const toasts = byId("toasts");
  const note = h("p.notice", { class: tone }, text);
  toasts.append(note);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild.remove();
  setTimeout(() => note.remove(), tone === "bad" ? 3 * TOAST_MS : TOAST_MS / 2);
}
