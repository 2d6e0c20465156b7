// Figures as people read them, and the small pieces that several panels share.

import { h } from "./dom.js";

const MIB = 2 ** 20;
const GIB = 2 ** 30;
const HUES = 7;
const TONES = {
  good: ["up", "loaded", "ready", "ok", "completed"],
  info: ["running", "in_progress", "validating", "busy", "loading", "unloading"],
  warn: ["waiting", "frozen", "lent", "paused", "degraded", "recovering", "resting", "suspect", "client_error", "cancelling"],
  idle: ["unloaded", "cancelled", "moved"],
};
const hues = new Map();

export const NONE = "–";

export function size(bytes) {
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds < 0.0005) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 120) return `${whole} s`;
  const minutes = Math.round(whole / 60);
  if (minutes < 120) return `${minutes} min`;
  return minutes < 2880 ? `${Math.round(minutes / 60)} h` : `${Math.round(minutes / 1440)} days`;
}

export function number(value) {
  return value.toLocaleString("en", value < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });
}

export const percent = (share) => (share === null ? NONE : `${Math.round(share * 100)}%`);
export const width = (share) => `width: ${Math.min(Math.max(share, 0), 1) * 100}%`;
export const clock = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
export const empty = (text) => h("p.empty", text);

/** A state that no tone lists is an error code. */
export function chip(state, text = state.replaceAll("_", " ")) {
  return h("span.chip", { class: Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad" }, text);
}

/** The class that gives a target one colour in every panel. */
export function hue(target) {
  if (!hues.has(target)) hues.set(target, `hue-${hues.size % HUES}`);
  return hues.get(target);
}

export function meter(share, label, tone) {
  const value = { "aria-valuenow": Math.round(share * 100), "aria-label": label };
  return h("div.meter", { role: "progressbar", ...value }, h("i", { class: tone, style: width(share) }));
}

/** A heading is a text, or a text and the class of its column. */
export function table(headings, rows) {
  const cell = (heading) => [heading].flat();
  const head = headings.map(cell).map(([text, column]) => h("th", { scope: "col", class: column }, text));
  const body = rows.map(({ key, cells }) =>
    h("tr", { "data-key": key }, cells.map((content, at) => h("td", { class: cell(headings[at])[1] }, content))),
  );
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}
