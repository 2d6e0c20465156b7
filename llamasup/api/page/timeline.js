// What was resident, paused or down, and when. All times are the daemon's, so the viewer's clock may be wrong.

import { h } from "./dom.js";
import { clock, duration, empty, hue, legend, timeOfDay, width } from "./parts.js";

const RANGES = { "2 min": 120, "15 min": 900, "1 h": 3600, "6 h": 21_600, "24 h": 86_400 };
const TICKS = [0, 0.25, 0.5, 0.75, 1];
const LOOKS = {
  loading: ["loading", "loading"],
  failed: ["bad", "failed"],
  session: ["info", "interactive session"],
  manual: ["warn", "paused by hand"],
  down: ["bad", "down"],
  recovering: ["warn", "recovering"],
  open: ["bad", "breaker open"],
  moved: ["warn", "failover"],
};
const SUFFIXES = { host: "host", breaker: "breaker", failover: "failovers" };

/** Returns the viewer's choice, or else the shortest range that holds all that is known, up to an hour. */
export function rangeFor(status, chosen) {
  return chosen ?? Object.values(RANGES).find((seconds) => seconds >= Math.min(status.now - status.known_since, 3600));
}

export function ranges(shown) {
  return Object.entries(RANGES).map(([text, seconds]) =>
    h("button", { "data-action": "range", "data-subject": seconds, "aria-pressed": `${seconds === shown}` }, text),
  );
}

export function timeline(lanes, now, range) {
  const since = now - range;
  const rows = lanes
    .flatMap(split)
    .map((lane) => ({ ...lane, spans: lane.spans.filter((span) => (span.end ?? now) >= since) }))
    .filter((lane) => lane.spans.length);
  if (!rows.length) return empty("Nothing was loaded, paused or down in this time.");

  const block = (lane, { state, start, end }) => {
    const [tone, words] = LOOKS[state] ?? [hue(lane.subject), state];
    const [from, to] = [Math.max(start, since), end ?? now];
    const style = `right: ${((now - to) / range) * 100}%; ${width((to - from) / range)}`;
    return h("i", { class: tone, style, title: `${clock(start)} ${words}, ${duration(Math.max(to - start, 0))}` });
  };
  const row = (lane) => {
    const blocks = lane.spans.map((span) => block(lane, span));
    return h(
      "div.lane",
      { "data-key": `${lane.kind} ${lane.subject}` },
      h("span", { title: lane.subject }, lane.subject, h("small", SUFFIXES[lane.kind])),
      h("div.track", { role: "img", "aria-label": `Last: ${blocks.at(-1).title}` }, blocks),
    );
  };
  const tickTime = (share) => timeOfDay(since + share * range).slice(0, range > 120 ? 5 : 8);
  const tick = (share) => h("span", share === 1 ? "now" : tickTime(share));
  const states = new Set(rows.flatMap((lane) => lane.spans.map((span) => span.state)));
  return [
    rows.map(row),
    h("div.lane", { "aria-hidden": "true" }, h("span"), h("div.axis", TICKS.map(tick))),
    legend([...states].map((state) => LOOKS[state] ?? ["hues", "loaded, in the model's colour"])),
  ];
}

function split(lane) {
  if (lane.kind !== "pause") return lane;
  const only = (state, subject) => ({ ...lane, subject, spans: lane.spans.filter((span) => span.state === state) });
  return [only("session", "Interactive sessions"), only("manual", "Paused by hand")];
}
