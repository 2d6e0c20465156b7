// One request, as `llamasup explain` tells it.

import { h } from "./dom.js";
import { chip, clock, duration, number, table, timeLeft } from "./parts.js";

export function requestDetails(request) {
  const { peer, tokens } = request;
  const route = new Set([request.model, ...request.via, request.pool, request.target].filter(Boolean));
  const facts = [
    ["Outcome", [chip(request.outcome), ` after ${duration(request.seconds)}`]],
    ["Why", why(request)],
    ["Arrived", `${clock(request.at)} from ${request.caller} at ${request.client}, ${request.path}`],
    ["Route", `${[...route].join(" → ")}, ${request.priority}`],
    ["Present wait", request.present_wait > 0 && duration(request.present_wait)],
    [`On ${request.host}`, waits(request)],
    [`On ${peer?.host}`, peer && (peer.outcome ? [waits(peer), peer.reason && `: ${why(peer)}`] : "unknown")],
    ["First token", request.first_token !== null && duration(request.first_token)],
    ["Tokens", tokens && `${tokens.input} in, ${tokens.cached} of them cached; ${tokens.output} out`],
    ["Speed", request.tokens_per_second && `${number(request.tokens_per_second)} tokens/s`],
    ["Reuse", request.reuse?.reason],
  ];
  const attempts = request.attempts.map((each) => ({
    cells: [each.target, duration(each.after), duration(each.seconds), ending(each, request)],
  }));
  const cuts = request.continuations.map((each) => ({
    cells: [each.target, duration(each.after), number(each.tokens), each.cause.replaceAll("_", " ")],
  }));
  const skipped = request.skipped.map((each) => ({ cells: [each.target, each.reason] }));
  return [
    h("dl", facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)])),
    attempts.length > 0 && table(["Attempt", ["After", "figure"], ["Took", "figure"], "Outcome"], attempts),
    cuts.length > 0 && table(["Cut and continued", ["After", "figure"], ["At token", "figure"], "Cause"], cuts),
    skipped.length > 0 && table(["Skipped", "Why, at the time"], skipped),
  ];
}

const why = (request) => request.reason && request.reason + timeLeft(request);

/** An attempt begins before its request has left the queue, so one that is "running" may still wait. */
function ending({ outcome, trouble }, request) {
  if (request.outcome === "waiting" && outcome === "running") return "waiting";
  return trouble && trouble !== outcome ? `${outcome}: ${trouble}` : outcome;
}

function waits(times) {
  const text = ["queued", "swapping", "paused"].map((name) => `${name} ${duration(times[name])}`).join(", ");
  return times.outcome === "waiting" ? `${text}, before the present wait` : text;
}
