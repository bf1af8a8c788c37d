// Selects the view, polls the service's status, and dispatches keys.

import { createElement, formatDuration, formatQuantity, formatTime, getElement, requestJson, updateChildren } from "./common.js";
import * as live from "./live.js";
import * as review from "./review.js";
import * as settings from "./settings.js";

const VIEWS = { live, review, settings };
const POLL_INTERVAL_MS = 2000;
const HIDDEN_POLL_INTERVAL_MS = 15_000;
const STATE_NAMES = {
  waiting: "Waiting for events",
  warming_up: "Warming up",
  scoring: "Scoring",
  stalled: "Input stalled",
  following: "Following Kafka",
  disconnected: "Disconnected",
};

let status = null;
let viewName = "live";
let pollTimer;

function createBanners() {
  const banners = status.problems.map((problem) => createElement("p.banner.error", problem));
  if (status.state === "stalled") {
    const duration = formatDuration(status.time - status.last_input_time);
    banners.push(createElement("p.banner.error", `No event has arrived for ${duration}. The last one was at ${formatTime(status.last_input_time)}.`));
  }
  if (status.state === "warming_up") {
    const unit = status.interval ? "intervals" : "events";
    const progress = `${formatCount(status.event_count)} of ${formatCount(status.settings.grace_period)} ${unit}`;
    banners.push(createElement("p.banner", `Warming up: ${progress} learned. Nothing is flagged until then.`));
  }
  if (status.last_rejection && status.since_start.rejected_count > status.since_start.event_count / 100) {
    const count = formatQuantity(status.since_start.rejected_count, "event");
    banners.push(createElement("p.banner", `${count} could not be scored. The last cause: ${status.last_rejection}`));
  }
  return banners;
}

function renderState(state, banners) {
  const element = getElement("state");
  if (element.dataset.state !== state) element.textContent = STATE_NAMES[(element.dataset.state = state)];
  document.body.classList.toggle("disconnected", state === "disconnected");
  updateChildren(getElement("banners"), banners);
  getElement("loading").hidden = true;
  const count = status ? status.stored.unlabelled_alerts : 0;
  const prefix = ["stalled", "disconnected"].includes(state) ? `${STATE_NAMES[state]} · ` : count ? `(${formatCount(count)}) ` : "";
  document.title = `${prefix}streamiforest`;
  Object.assign(getElement("review-count"), { hidden: !count, textContent: formatCount(count) });
}

function renderStatus() {
  renderState(status.state, createBanners());
  document.body.classList.toggle("following", status.mode === "follow");
  const [textContent, title] = status.mode === "demo" ? ["Demo", "The payments are simulated."]
    : status.is_durable ? ["", ""] : ["Not saved", "Without --state-directory, the model, alerts and marks are discarded at exit."];
  Object.assign(getElement("mode"), { textContent, title, hidden: !textContent });
  for (const name of Object.keys(VIEWS)) getElement(name).hidden = name !== viewName;
}

function renderError(error) {
  const age = status ? ` What you see is from ${formatTime(status.time)}.` : "";
  const text = error.status === 401 ? "The token was not accepted. Reload the page to enter it again." : `${error.message}. Retrying.${age}`;
  renderState(error.status && error.status !== 401 && status ? status.state : "disconnected", [createElement("p.banner.error", text)]);
}

async function pollService() {
  try {
    status = await requestJson("v1/status");
    renderStatus();
    if (!document.hidden) await VIEWS[viewName].refreshView(status);
  } catch (error) {
    renderError(error);
  }
  clearTimeout(pollTimer);
  pollTimer = setTimeout(pollService, document.hidden ? HIDDEN_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

function applyLocation() {
  const [name, query] = location.hash.slice(1).split("?");
  viewName = Object.hasOwn(VIEWS, name) ? name : "live";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${viewName}` ? "page" : null;
  if (status) for (const name of Object.keys(VIEWS)) getElement(name).hidden = name !== viewName;
  if (viewName === "review") review.openView(new URLSearchParams(query));
  pollService();
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || getElement("help").open) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") {
      event.preventDefault(); // A search field would otherwise be cleared.
      event.target.blur();
    }
    return;
  }
  const name = Object.keys(VIEWS)[Number(event.key) - 1];
  if (name) location.hash = name;
  else if (event.key === "?") getElement("help").showModal();
  else if (viewName === "review" && review.handleKey(event)) event.preventDefault();
}

getElement("show-help").onclick = () => getElement("help").showModal();
getElement("close-help").onclick = () => getElement("help").close();
addEventListener("hashchange", applyLocation);
addEventListener("keydown", handleKey);
// A view dispatches this after it has changed the service's state, or needs other data.
addEventListener("refresh", pollService);
document.addEventListener("visibilitychange", pollService);
applyLocation();
