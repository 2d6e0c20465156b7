// Figures as people read them, and the small pieces that several panels share.

import { h } from "./dom.js";

const MIB = 2 ** 20;
const GIB = 2 ** 30;
const HUES = 12;
const HALF_A_DAY = 12 * 3600;
const TONES = {
  good: ["up", "loaded", "ready", "ok", "completed"],
  info: ["running", "in_progress", "validating", "busy", "loading", "unloading"],
  warn: [
    ...["waiting", "frozen", "lent", "paused", "degraded", "recovering", "resting", "suspect"],
    ...["client_error", "cancelling", "maintenance"],
  ],
  idle: ["unloaded", "cancelled", "moved", "request_cancelled"],
};

export const NONE = "–";

export function size(bytes) {
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds < 0.0005) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 9.95 && !Number.isInteger(seconds)) return `${seconds.toFixed(1)} s`;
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
export const timeLeft = ({ expected_wait: wait }) => (wait ? `; about ${duration(Math.ceil(wait))} to go` : "");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
export const empty = (text) => h("p.empty", text);

let now = 0; // the daemon's time, since the viewer's clock may be wrong

export function setClock(unixTime) {
  now = unixTime;
}

export const timeOfDay = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");

/** Returns the time of day, with the date too if it is 12 hours or more from now. */
export function clock(unixTime) {
  const time = timeOfDay(unixTime);
  if (Math.abs(now - unixTime) < HALF_A_DAY) return time;
  const date = new Date(unixTime * 1000).toLocaleDateString("en-US", { month: "short", day: "2-digit" });
  return `${date} ${time.slice(0, 5)}`;
}

/** A state that no tone lists is an error code. */
export function chip(state, text = state.replaceAll("_", " ")) {
  return h("span.chip", { class: Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad" }, text);
}

/**
 * Returns a function from each name to the class of its colour. A name's own letters choose that, so it is the same on
 * every visit. One whose colour is taken gets the next that is free.
 */
export function palette(names) {
  const given = new Map();
  const hash = (name) => [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 1_000_003, 0);
  for (const name of [...new Set(names)].sort().slice(0, HUES)) {
    let at = hash(name) % HUES;
    while ([...given.values()].includes(at)) at = (at + 1) % HUES;
    given.set(name, at);
  }
  return (name) => `hue-${given.get(name) ?? hash(name) % HUES}`;
}

/** The class that gives a target one colour in every panel. */
export let hue = palette([]);

export function colourModels(servers) {
  hue = palette(servers.flatMap((server) => server.models.map((model) => `${server.name}/${model.name}`)));
}

export function legend(entries) {
  return h("p.legend", entries.map(([tone, text]) => h("span", h("i.swatch", { class: tone }), text)));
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
