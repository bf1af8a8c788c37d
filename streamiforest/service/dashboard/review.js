// The review queue: the filtered list of alerts, the selection, marks and undo.

import { renderAlertDetail, replaceDetail } from "./alert_detail.js";
import {
  createAlertRow, createButton, createElement, debounce, formatQuantity, getElement, requestJson, showToast, updateChildren,
} from "./common.js";

const PAGE_SIZE = 50;
const MAX_NEW_ALERTS = 100;
const filterForm = getElement("filters");
const detailPanel = getElement("detail");

let status = null;
let alerts = [];
let nextBefore = null;
// No alert up to this id is new, so a poll for new alerts does not search the whole store again.
let searchedId = 0;
let incidentKey = null;
let selectedId = null;
let displayedAlert = null;
// Counts list requests, so that a slow reply to an earlier filter is discarded.
let listVersion = 0;
let listState = "initial"; // Then "loading", "loaded" or "failed".
const undoStack = [];
// Marks are sent one at a time, so that the service receives them in the order made.
let markQueue = Promise.resolve();

const readFilter = () => ({ ...Object.fromEntries(new FormData(filterForm)), incident_key: incidentKey });
const findSelectedIndex = () => alerts.findIndex((alert) => alert.id === selectedId);
const findAlert = (id) => alerts.find((alert) => alert.id === id) ?? (displayedAlert?.id === id ? displayedAlert : null);

function showListMessage(...children) {
  getElement("list-message").replaceChildren(...children);
  getElement("list-message").hidden = !children.length;
}

function describeEmptyList() {
  const { label, ...otherFilters } = readFilter();
  if (status && !status.stored.alerts) return "No alerts yet. They appear here as they are raised.";
  return label === "none" && !Object.values(otherFilters).some(Boolean) ? "Every alert has been reviewed." : "No alert matches these filters.";
}

function renderList() {
  const rows = alerts.map((alert) => Object.assign(createAlertRow(alert), alert.id === selectedId ? { ariaCurrent: "true" } : { tabIndex: -1 }));
  if (rows.length && findSelectedIndex() < 0) rows[0].tabIndex = 0;
  updateChildren(getElement("alerts"), rows);
  getElement("older-alerts").hidden = nextBefore === null;
  if (listState === "loaded") showListMessage(...(alerts.length ? [] : [describeEmptyList()]));
  const selected = findAlert(selectedId);
  getElement("actions").hidden = selectedId === null;
  getElement("mark-true").ariaPressed = selected?.label === true;
  getElement("mark-false").ariaPressed = selected?.label === false;
  getElement("undo").disabled = !undoStack.length;
}

async function loadAlerts({ isOlderPage = false, keepsSelection = false } = {}) {
  const version = ++listVersion;
  listState = "loading";
  if (!isOlderPage) searchedId = status?.alert_count ?? 0;
  if (!alerts.length) showListMessage("Loading…");
  try {
    const page = await requestJson("v1/alerts", { query: { ...readFilter(), limit: PAGE_SIZE, before: isOlderPage && nextBefore } });
    if (version !== listVersion) return;
    [alerts, nextBefore, listState] = [isOlderPage ? [...alerts, ...page.alerts] : page.alerts, page.next_before, "loaded"];
  } catch (error) {
    if (version !== listVersion) return;
    if (!isOlderPage) [alerts, nextBefore] = [[], null];
    listState = "failed";
    showListMessage(`The alerts could not be loaded: ${error.message}.`, createButton("Try again", () => loadAlerts({ isOlderPage })));
  }
  if (!isOlderPage) {
    getElement("new-alerts").hidden = true;
    getElement("list-panel").scrollTop = 0;
  }
  if (isOlderPage || keepsSelection) renderList();
  else selectAlert(alerts[0]?.id ?? null);
}

async function selectAlert(id) {
  const hadFocus = getElement("alerts").contains(document.activeElement);
  selectedId = id;
  renderList();
  const row = getElement("alerts").children[findSelectedIndex()];
  row?.scrollIntoView({ block: "nearest" });
  if (hadFocus) row?.focus();
  if (id === null) {
    getElement("review").classList.remove("detail-open");
    return replaceDetail(detailPanel, createElement("p.empty", "An alert's reasons and event are shown here."));
  }
  detailPanel.ariaBusy = "true";
  try {
    const alert = await requestJson(`v1/alerts/${id}`);
    if (id !== selectedId) return;
    renderAlertDetail(detailPanel, (displayedAlert = alert), status);
    getElement("detail-panel").scrollTop = 0;
    renderList();
  } catch (error) {
    if (id === selectedId) replaceDetail(detailPanel, createElement("p.empty", `${error.message}.`, createButton("Try again", () => selectAlert(id))));
  }
}

function moveSelection(offset) {
  const index = findSelectedIndex() + offset;
  if (alerts[index]) selectAlert(alerts[index].id);
  if (index >= alerts.length - 5 && nextBefore !== null && listState === "loaded") loadAlerts({ isOlderPage: true });
}

// The label is shown at once, and reverted if the service does not accept it.
function sendLabel(alert, label, successText, onFailure) {
  const previousLabel = alert.label;
  const showLabel = (value) => {
    for (const copy of [alert, findAlert(alert.id)]) if (copy) copy.label = value;
    renderList();
  };
  showLabel(label);
  markQueue = markQueue.then(async () => {
    try {
      await requestJson("v1/labels", { method: "POST", body: { alert_id: alert.id, is_anomaly: label } });
      showToast(successText);
      dispatchEvent(new Event("refresh"));
    } catch (error) {
      onFailure();
      showLabel(previousLabel);
      showToast(`The mark was not saved: ${error.message}.`, true);
    }
  });
}

function markSelectedAlert(label) {
  const alert = findAlert(selectedId);
  if (!alert) return;
  const entry = { alert, previousLabel: alert.label };
  undoStack.push(entry);
  sendLabel(alert, label, `Marked as a ${label} alert`, () => undoStack.includes(entry) && undoStack.splice(undoStack.indexOf(entry), 1));
  if (findSelectedIndex() >= 0) moveSelection(1);
}

function undoLastMark() {
  const entry = undoStack.pop();
  if (!entry) return;
  sendLabel(entry.alert, entry.previousLabel, "Mark undone", () => undoStack.push(entry));
  markQueue.then(() => selectAlert(entry.alert.id));
}

function setIncidentFilter(key) {
  incidentKey = key;
  Object.assign(getElement("incident-filter"), { hidden: !key, textContent: `Incident ${key} ✕` });
}

function openAlert(id) {
  getElement("review").classList.add("detail-open");
  selectAlert(id);
}

export function openView(parameters) {
  const alertId = Number(parameters.get("alert"));
  if (parameters.has("incident")) {
    filterForm.reset();
    filterForm.elements.label.value = "";
  }
  setIncidentFilter(parameters.get("incident"));
  getElement("review").classList.remove("detail-open");
  if (alertId) openAlert(alertId);
  loadAlerts({ keepsSelection: Boolean(alertId) });
}

// New alerts are announced, and not inserted, so that the list does not move during a review.
export async function refreshView(newStatus) {
  const isFirstStatus = status === null;
  status = newStatus;
  if (isFirstStatus && displayedAlert?.id === selectedId) renderAlertDetail(detailPanel, displayedAlert, status);
  const select = filterForm.elements.field;
  const listedFields = new Set([...select.options].map((option) => option.value));
  const fields = Object.keys(status.field_roles).filter((field) => !["id", "ignored", "time"].includes(status.field_roles[field]));
  for (const field of new Set([...fields, ...alerts.flatMap((alert) => alert.reasons.map((reason) => reason.field))])) {
    if (!listedFields.has(field)) select.add(new Option(field, field));
  }
  if (listState === "loading") return;
  const version = listVersion;
  const page = await requestJson("v1/alerts", { query: { ...readFilter(), limit: MAX_NEW_ALERTS, after: Math.max(alerts[0]?.id ?? 0, searchedId) } });
  if (version !== listVersion) return;
  if (!page.alerts.length) searchedId = newStatus.alert_count;
  if (!alerts.length) return page.alerts.length || listState === "failed" ? loadAlerts({ keepsSelection: selectedId !== null }) : renderList();
  const countText = page.next_before ? `${MAX_NEW_ALERTS}+ new alerts` : formatQuantity(page.alerts.length, "new alert");
  Object.assign(getElement("new-alerts"), { hidden: !page.alerts.length, textContent: `Show ${countText}` });
}

// Returns whether the key has an action.
export function handleKey(event) {
  const action = {
    j: () => moveSelection(1),
    k: () => moveSelection(-1),
    arrowdown: () => moveSelection(1),
    arrowup: () => moveSelection(-1),
    // A key that is held down must not mark the whole queue.
    t: () => event.repeat || markSelectedAlert(true),
    f: () => event.repeat || markSelectedAlert(false),
    u: undoLastMark,
    n: loadAlerts,
    "/": () => filterForm.elements.search.select(),
  }[event.key.toLowerCase()];
  action?.();
  return Boolean(action);
}

// A link to an alert within this view keeps the list and its filters.
getElement("queue").onclick = (event) => {
  const id = /^#review\?alert=(\d+)$/.exec(event.target.closest("a")?.hash)?.[1];
  if (!id || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", `#review?alert=${id}`);
  openAlert(Number(id));
};
filterForm.oninput = debounce(loadAlerts, 200);
filterForm.onsubmit = (event) => {
  event.preventDefault();
  document.activeElement.blur();
};
getElement("incident-filter").onclick = () => (location.hash = "review");
getElement("new-alerts").onclick = () => loadAlerts();
getElement("older-alerts").onclick = () => loadAlerts({ isOlderPage: true });
getElement("mark-true").onclick = () => markSelectedAlert(true);
getElement("mark-false").onclick = () => markSelectedAlert(false);
getElement("undo").onclick = undoLastMark;
getElement("back").onclick = () => getElement("review").classList.remove("detail-open");
