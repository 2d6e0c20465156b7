// Keeps the latest state, and draws it.

import { perform, refreshDetails } from "./actions.js";
import { follow } from "./api.js";
import { byId, show } from "./dom.js";
import * as fleet from "./fleet.js";
import { notices } from "./notices.js";
import { colourModels, setClock } from "./parts.js";
import { rangeFor, ranges, timeline } from "./timeline.js";
import * as traffic from "./traffic.js";
import { usage } from "./usage.js";

const state = {};
const unfolded = new Set();
let chosenRange = null;
let drawnLog = null;
let drawnMinute = null;

function draw() {
  const { status } = state;
  setClock(status.now);
  colourModels(status.servers);
  const range = rangeFor(status, chosenRange);
  const panels = {
    hosts: fleet.hosts(status),
    notices: notices(status),
    overview: fleet.overview(status),
    servers: fleet.servers(status, unfolded),
    ranges: ranges(range),
    timeline: timeline(state.timeline, status.now, range),
    pools: traffic.pools(state.pools),
    running: traffic.running(status),
    queue: traffic.queue(status),
    batches: traffic.batches(status),
    requests: traffic.requests(state.requests, status.servers),
    usage: usage(state.usage, status.now),
  };
  // Even a log that has not changed is drawn each minute, since its lines get a date as they grow old.
  const minute = Math.floor(status.now / 60);
  if (state.log !== drawnLog || minute !== drawnMinute) panels.log = traffic.log(state.log);
  drawnLog = state.log;
  drawnMinute = minute;
  for (const [id, content] of Object.entries(panels)) show(byId(id), content);
  document.title = `${status.host} · llamasup`;
  document.querySelector("main").hidden = false;
}

function showConnection(trouble) {
  const connection = byId("connection");
  const text = trouble ? "Reconnecting" : "Live";
  if (connection.textContent !== text) connection.textContent = text;
  connection.className = `chip ${trouble ? "bad" : "good"}`;
  const warning = trouble ? `${trouble}${state.status ? " What is shown is out of date." : ""}` : "";
  if (byId("offline").textContent !== warning) byId("offline").textContent = warning;
  byId("offline").hidden = !trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
}

/** Marks what is shown as old, for the time between a hidden tab's return and its first update. */
function showConnecting() {
  byId("connection").textContent = "Connecting";
  byId("connection").className = "chip";
  document.body.classList.add("stale");
}

function onPart(name, data) {
  state[name] = data;
  if (name !== "status") return; // it ends every update
  showConnection(null);
  draw();
  refreshDetails();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (!button) return;
  const { action, subject = "" } = button.dataset;
  if (action === "close") {
    button.closest("dialog").close();
  } else if (action === "range") {
    chosenRange = Number(subject);
    draw();
  } else if (action === "unfold") {
    if (!unfolded.delete(subject)) unfolded.add(subject);
    draw();
  } else {
    perform(button, draw);
  }
});

follow(onPart, showConnection, showConnecting);
