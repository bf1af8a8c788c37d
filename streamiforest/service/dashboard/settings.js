// The settings view: decision settings with a preview, and the field roles.

import {
  createElement, debounce, formatQuantity, formatRate, formatValue, getElement, requestJson, showToast, updateChildren,
} from "./common.js";

const MAX_ROLE_ROWS = 500;
const DISPLAYED_MODEL_SETTINGS = ["time", "entities", "by", "event_id", "window"];
const form = getElement("settings-form");

let savedTexts = null;
let previewVersion = 0;

// Text that is not a number goes to the service as it is, which names the problem.
function parseRate(text) {
  const number = text.endsWith("%") ? Number((text.slice(0, -1) / 100).toPrecision(12)) : Number(text);
  return !text ? null : Number.isFinite(number) ? number : text;
}

const parseRules = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

function formatSettings(settings) {
  return {
    alert_rate: formatRate(settings.alert_rate),
    threshold: String(settings.threshold ?? ""),
    incident_rate: formatRate(settings.incident_rate),
    suppress: settings.suppress.map((rule) => rule.replaceAll("\n", " ")).join("\n").trim(),
  };
}

function readChanges() {
  const entries = [...new FormData(form)].map(([name, text]) => [name, text.trim()]).filter(([name, text]) => text !== savedTexts[name]);
  return Object.fromEntries(entries.map(([name, text]) => [name, (name === "suppress" ? parseRules : parseRate)(text)]));
}

const hasChanges = () => Object.keys(readChanges()).length > 0;

function renderPreview(...children) {
  updateChildren(getElement("preview"), [createElement("h3", "Preview"), ...children.filter(Boolean)]);
}

function renderCounts(counts) {
  if (!counts.alert_count) return renderPreview(createElement("p", "The settings are valid. There are no alerts yet to try them on."));
  const rateCount = counts.alert_count - counts.remaining_count - counts.suppressed_count;
  renderPreview(
    createElement("p", createElement("b", formatCount(counts.remaining_count)), ` of the last ${formatQuantity(counts.alert_count, "alert")} would remain`),
    Object.assign(createElement("meter"), { value: counts.remaining_count / counts.alert_count }),
    createElement("p", `The rate or threshold removes ${formatCount(rateCount)}, and the rules remove ${formatCount(counts.suppressed_count)}.`),
    counts.true_count > 0 && createElement("p", `${counts.remaining_true_count} of ${counts.true_count} marked true would remain.`),
    counts.false_count > 0 && createElement("p", `${counts.remaining_false_count} of ${counts.false_count} marked false would remain.`),
    createElement("p.note", "An estimate from stored alerts. It does not count alerts that a higher rate or a removed rule would add."),
  );
}

async function requestPreview() {
  const version = ++previewVersion;
  if (!hasChanges()) return renderPreview(createElement("p.note", "Change a setting to see how many recent alerts would remain."));
  try {
    const counts = await requestJson("v1/settings/preview", { method: "POST", body: readChanges() });
    if (version === previewVersion) renderCounts(counts);
  } catch (error) {
    if (version === previewVersion) renderPreview(createElement("p.banner.error", error.message));
  }
}

function updateButtons() {
  getElement("apply").disabled = getElement("discard").disabled = !hasChanges();
}

function fillForm(texts) {
  savedTexts = texts;
  for (const [name, text] of Object.entries(texts)) form.elements[name].value = text;
  updateButtons();
  requestPreview();
}

function createRolesTable(status) {
  const roles = Object.entries(status.field_roles);
  if (status.mode === "follow") return createElement("p.empty", `This service follows the topic ${status.followed_topic}. The Kafka workers hold the settings and the field roles.`);
  if (!roles.length) return createElement("p.empty", "Roles are inferred when warm-up ends.");
  const createRow = ([field, role]) => createElement("tr", createElement("td.name", createElement("bdi", field)), createElement("td", role), createElement("td.note", status.role_descriptions[role]));
  return createElement(
    "table",
    createElement("thead", createElement("tr", ["Field", "Role", "Treatment"].map((title) => createElement("th", title)))),
    createElement("tbody", roles.slice(0, MAX_ROLE_ROWS).map(createRow)),
  );
}

export function refreshView(status) {
  const texts = formatSettings(status.settings);
  if (!savedTexts || (!hasChanges() && JSON.stringify(texts) !== JSON.stringify(savedTexts))) fillForm(texts);
  updateChildren(getElement("roles"), [createRolesTable(status)]);
  const names = DISPLAYED_MODEL_SETTINGS.filter((name) => String(status.settings[name] ?? ""));
  const description = names.map((name) => `${name} ${formatValue(status.settings[name])}`).join(", ");
  Object.assign(getElement("model-settings"), { hidden: status.mode === "follow", textContent: `Model settings, which are read-only: ${description}.` });
}

const schedulePreview = debounce(requestPreview, 300);
form.oninput = ({ target }) => {
  if (target.name === "alert_rate") form.elements.threshold.value = "";
  updateButtons();
  schedulePreview();
};
form.onsubmit = async (event) => {
  event.preventDefault();
  try {
    const { warnings, ...settings } = await requestJson("v1/settings", { method: "PATCH", body: readChanges() });
    fillForm(formatSettings(settings));
    showToast(warnings ? `Settings applied, but ${warnings.join("; ")}` : "Settings applied", Boolean(warnings));
  } catch (error) {
    showToast(`The settings were not applied: ${error.message}`, true);
  }
};
getElement("discard").onclick = () => fillForm(savedTexts);
