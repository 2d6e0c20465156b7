// One request, as `llamasup explain` tells it.

import { h } from "./dom.js";
import { chip, clock, duration, number, table } from "./parts.js";

export function requestDetails(request) {
  const { peer, tokens } = request;
  const route = new Set([request.model, ...request.via, request.pool, request.target].filter(Boolean));
  const facts = [
    ["Outcome", [chip(request.outcome), ` after ${duration(request.seconds)}`]],
    ["Why", request.reason],
    ["Arrived", `${clock(request.at)} from ${request.caller} at ${request.client}, ${request.path}`],
    ["Route", `${[...route].join(" → ")}, ${request.priority}`],
    ["Present wait", request.present_wait > 0 && duration(request.present_wait)],
    [`On ${request.host}`, waits(request)],
    [`On ${peer?.host}`, peer && (peer.outcome ? [waits(peer), peer.reason && `: ${peer.reason}`] : "unknown")],
    ["First token", request.first_token !== null && duration(request.first_token)],
    ["Tokens", tokens && `${tokens.input} in, ${tokens.cached} of them cached; ${tokens.output} out`],
    ["Speed", request.tokens_per_second && `${number(request.tokens_per_second)} tokens/s`],
  ];
  const attempts = request.attempts.map((each) => ({
    cells: [each.target, duration(each.after), duration(each.seconds), each.outcome],
  }));
  const skipped = request.skipped.map((each) => ({ cells: [each.target, each.reason] }));
  return [
    h("dl", facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)])),
    attempts.length > 0 && table(["Attempt", ["After", "figure"], ["Took", "figure"], "Outcome"], attempts),
    skipped.length > 0 && table(["Skipped", "Why, at the time"], skipped),
  ];
}

function waits(times) {
  const text = ["queued", "swapping", "paused"].map((name) => `${name} ${duration(times[name])}`).join(", ");
  return times.outcome === "waiting" ? `${text}, before the present wait` : text;
}
