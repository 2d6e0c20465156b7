// Who has used how much in the last day, as a plot by the hour and as a table.

import { h } from "./dom.js";
import { NONE, duration, empty, number, palette, percent, table, timeOfDay } from "./parts.js";

const HOUR = 3600;
const HOURS = 24;
const SHOWN_CLIENTS = 8;

export function usage(all, now) {
  if (!all) return empty("No history is kept, or it cannot be read.");
  if (!all.clients.length) return empty("No requests in the last day.");
  const shown = all.clients.slice(0, SHOWN_CLIENTS);
  const more = all.clients.length - shown.length;
  const hue = palette(shown.map((each) => each.name));
  const rest = more > 0 && empty(`And ${more} more; see llamasup usage.`);
  return h("div.usage", plot(all.hours, now, hue), h("div", clients(shown, hue), rest));
}

function plot(hours, now, hue) {
  const starts = Array.from({ length: HOURS }, (_, at) => (Math.floor(now / HOUR) - HOURS + 1 + at) * HOUR);
  const columns = starts.map((start) => hours.filter((each) => each.at === start));
  const most = Math.max(1, ...columns.map((column) => column.reduce((sum, each) => sum + each.requests, 0)));
  const hourOf = (at) => timeOfDay(at).slice(0, 5);
  const block = ({ at, client, requests, output_tokens: tokens }) => {
    const title = `${hourOf(at)} ${client}: ${number(requests)} requests, ${number(tokens)} tokens out`;
    return h("i", { class: hue(client), style: `height: ${(requests / most) * 100}%`, title });
  };
  const ticks = [hourOf(starts[0]), hourOf(starts[HOURS / 2]), "now"];
  const label = `Requests in each hour, up to ${number(most)}`;
  return h(
    "div",
    h("p.hint", label),
    h("div.plot", { role: "img", "aria-label": label }, columns.map((column) => h("div", column.map(block)))),
    h("div.axis", { "aria-hidden": "true" }, ticks.map((text) => h("span", text))),
  );
}

function clients(rows, hue) {
  const minor = (name) => [name, "figure minor"];
  const headings = ["Client", ["Requests", "figure"], minor("Failed"), minor("Tokens in"), minor("Reused")];
  const cells = (each) => [
    [h("i.swatch", { class: hue(each.name) }), ` ${each.name} `, !each.is_key && h("small", "program")],
    number(each.requests),
    each.failed ? number(each.failed) : NONE,
    number(each.input_tokens),
    percent(each.input_tokens ? each.cached_tokens / each.input_tokens : null),
    number(each.output_tokens),
    each.gpu_seconds ? duration(each.gpu_seconds) : NONE,
    each.cost ? number(each.cost) : NONE,
  ];
  return table(
    [...headings, ["Out", "figure"], ["GPU time", "figure"], minor("Cost")],
    rows.map((each) => ({ key: `${each.is_key} ${each.name}`, cells: cells(each) })),
  );
}
