// Serializes the form into the URL's query string, and replaces #view with the HTML that the server renders for it.
import { addModelId, getElement, preserveFocus, sendRequest, setModelReplacedHandler, showErrors, wasModelReplaced } from "./common.js";

const PREVIEW_DELAY_MS = 900;
const form = getElement("scenario");
const view = getElement("view");
const initialParams = new URLSearchParams(form.dataset.query);
const subject = initialParams.get("row") ?? "";
// The parameters that have no field in the form.
const viewParams = new URLSearchParams([...initialParams].filter(([name]) => /^(exclude$|curve$|anchor\.)/.test(name)));

// An edit lasts until its field is left or Enter is pressed. However often it is previewed, it has one history entry,
// and its change is measured from one `baseline` prediction.
let edit = { isFinished: true };
let previewTimer = null;
let requestedQueryString = buildQueryString();
let currentSearch;
let refreshQueue = Promise.resolve();
let clickCompletion = Promise.resolve();
let isModelReplaced = false;
let isLoadingReasons = false;

function isFieldSet(field) {
  return field.type === "checkbox" ? field.checked : field.value !== (field.dataset.stored ?? "");
}

function differsFromMarkup(field) {
  if (field.tagName === "SELECT") return !field.selectedOptions[0].defaultSelected;
  return field.type === "checkbox" ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

/** Returns [name, value] for each field that differs from its default: of the subject's values, or else of the rest. */
function getFieldParams(areValues) {
  const fields = [...form.querySelectorAll("[name]")].filter((field) => field.name.startsWith("set.") === areValues);
  return fields.filter(isFieldSet).map((field) => [field.name, field.value]);
}

function buildQueryString() {
  const rowParams = subject ? [["row", subject]] : [];
  return `${new URLSearchParams([...rowParams, ...getFieldParams(true), ...getFieldParams(false), ...viewParams])}`;
}

/** Returns the URL that opens `row`, or a new row if it is empty, with the current filters and curve. */
function buildRowUrl(row) {
  const params = [["row", row], ...getFieldParams(false), ["curve", viewParams.get("curve")]];
  return addModelId(`./?${new URLSearchParams(params.filter(([, value]) => value))}`);
}

/** Updates what depends on the form and the view: links to rows, highlighted fields, their counts and the summary bar. */
function updateDerivedElements() {
  for (const link of document.querySelectorAll("a[data-row]")) link.href = buildRowUrl(link.dataset.row);
  for (const field of form.querySelectorAll("[name]")) {
    field.classList.toggle("changed", isFieldSet(field) && Boolean(subject || !field.name.startsWith("set.")));
  }
  for (const [sectionId, state] of [["values", "changed"], ["filters", "set"]]) {
    const count = getElement(sectionId).querySelectorAll(".changed").length;
    getElement(sectionId).querySelector(".count").textContent = count ? `${count} ${state}` : "";
  }
  const result = view.inert ? "No prediction: see the error" : getElement("answer")?.dataset.summary;
  const summary = `${wasModelReplaced ? "New model · " : ""}${result ?? "No prediction yet"}`;
  const summaryBar = getElement("summary-bar");
  if (summary !== summaryBar.textContent) summaryBar.textContent = summary; // A screen reader announces each change.
}

function writeUrl(queryString, isNewEntry) {
  history[isNewEntry ? "pushState" : "replaceState"](null, "", addModelId(`./?${queryString}`));
  currentSearch = location.search;
}

/** Reloads the scenario under the new model. The URL keeps the old model's ID, which makes the page show a notice. */
function reloadPage() {
  if (buildQueryString() !== requestedQueryString) writeUrl(buildQueryString(), !edit.hasHistoryEntry);
  history.replaceState({ focusedId: document.activeElement.id }, "");
  history.scrollRestoration = "manual"; // The notice is at the top.
  location.reload();
}

/** Starts an edit of `field`, unless one is in progress. A button's click is an edit with no field. */
function beginEdit(field) {
  if (edit.isFinished || edit.field !== field) edit = { field };
}

/** Requests the view of the form's current state. Returns a promise that resolves when it is displayed or has failed. */
function previewEdit() {
  clearTimeout(previewTimer);
  previewTimer = null;
  const queryString = buildQueryString();
  const previewedEdit = edit;
  if (isModelReplaced) {
    reloadPage();
  } else if (queryString !== requestedQueryString) {
    writeUrl(queryString, !edit.hasHistoryEntry);
    edit.hasHistoryEntry = true;
    requestedQueryString = queryString;
    view.setAttribute("aria-busy", true);
    refreshQueue = refreshQueue.then(() => refreshView(queryString, previewedEdit));
  }
  const queue = refreshQueue;
  return queue.then(() => queue === refreshQueue && !previewTimer && view.removeAttribute("aria-busy"));
}

function finishEdit() {
  edit.isFinished = true;
  return previewEdit();
}

async function refreshView(queryString, previewedEdit) {
  previewedEdit.baseline ??= getElement("answer")?.dataset.token ?? "";
  if (queryString !== requestedQueryString) return;
  let html, error;
  try {
    const response = await sendRequest(`view?${queryString}`, { headers: { "X-Before": previewedEdit.baseline } });
    html = await response.text();
  } catch (requestError) {
    if (queryString !== requestedQueryString) return;
    error = requestError;
    if (error.status !== 422) requestedQueryString = null; // The failure may be transient, so allow a retry.
  }
  await clickCompletion;
  preserveFieldPosition(() => {
    view.inert = Boolean(error); // Its content is stale.
    if (!error) replaceView(html);
    showErrors(error);
  });
  updateDerivedElements();
  if (!error) loadPendingReasons();
}

/** Fills in the reasons of a view that the server rendered before it could give them. */
async function loadPendingReasons() {
  const placeholder = view.querySelector("#reasons[data-pending]");
  if (!placeholder || isLoadingReasons) return;
  isLoadingReasons = true;
  const fragment = document.createElement("template");
  fragment.innerHTML = await sendRequest(placeholder.dataset.pending).then((response) => response.text()).catch(() => "");
  await clickCompletion;
  placeholder.replaceWith(fragment.content.getElementById("reasons") ?? "");
  isLoadingReasons = false;
  loadPendingReasons(); // The view may have been replaced meanwhile.
}

function replaceView(html) {
  const scrollLeft = getElement("grid")?.scrollLeft ?? 0;
  preserveFocus(() => (view.innerHTML = html), view);
  getElement("grid")?.scrollTo(scrollLeft, 0);
}

/** Calls `updateDom`, and then scrolls so that a focused form field is at the same position in the viewport. */
function preserveFieldPosition(updateDom) {
  const field = form.contains(document.activeElement) ? document.activeElement : null;
  const top = field?.getBoundingClientRect().top;
  updateDom();
  for (const scroller of field ? [getElement("controls"), window] : []) {
    scroller.scrollBy(0, field.getBoundingClientRect().top - top);
  }
}

/** Follows the download link `linkId` once the view shows every edit, unless that fails or the model was replaced. */
async function downloadView(linkId) {
  const [modelId] = await Promise.all([sendRequest("model-id").then((response) => response.json(), () => null), finishEdit()]);
  if (modelId && modelId !== document.body.dataset.model) reloadPage();
  else if (!view.inert) getElement(linkId)?.click();
}

/** Makes the current values those for which the comparables are chosen. */
function moveAnchor() {
  for (const name of [...viewParams.keys()]) if (name.startsWith("anchor.")) viewParams.delete(name);
  for (const [name, value] of getFieldParams(true)) viewParams.append(name.replace("set.", "anchor."), value);
}

form.addEventListener("input", ({ target: field }) => {
  if (!field.name) return;
  beginEdit(field);
  updateDerivedElements();
  if (field.type === "checkbox") return finishEdit();
  if (field.tagName === "SELECT") return previewEdit();
  view.setAttribute("aria-busy", true);
  clearTimeout(previewTimer);
  previewTimer = setTimeout(previewEdit, PREVIEW_DELAY_MS);
});
form.addEventListener("focusout", finishEdit);
form.addEventListener("keydown", ({ key }) => key === "Enter" && finishEdit());
form.addEventListener("pointerdown", ({ target }) => target.tagName === "SELECT" && finishEdit());
form.addEventListener("submit", (event) => event.preventDefault());

// Pressing a button ends the edit of a field. The view must not be replaced under the pointer until the click is over.
view.addEventListener("pointerdown", ({ target, button }) => {
  if (button || !target.closest("a, button")) return;
  clickCompletion = new Promise((resolve) => {
    for (const eventType of ["pointerup", "pointercancel", "contextmenu"]) {
      addEventListener(eventType, () => setTimeout(resolve), { once: true });
    }
  });
});
view.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
view.addEventListener("click", (event) => {
  const control = event.target.closest("a, button");
  if (!control) return;
  // The second click of a double click may hit whatever has replaced the target of the first.
  if (event.detail > 1) return event.preventDefault();
  if ("download" in control.dataset && event.isTrusted) {
    event.preventDefault();
    downloadView(control.id);
  }
  if (control.tagName === "A") return;
  const { strike, restore } = control.dataset;
  finishEdit();
  beginEdit(null);
  if (strike || restore) viewParams.delete("exclude", strike || restore);
  if (strike) viewParams.append("exclude", strike);
  if (control.id === "anchor") moveAnchor();
  finishEdit();
});
view.addEventListener("change", ({ target }) => {
  viewParams.set("curve", target.value);
  edit.hasHistoryEntry = true; // Another curve is not a change to the scenario.
  finishEdit();
});

getElement("find")?.addEventListener("input", ({ target }) => {
  const searchText = target.value.trim().toLowerCase();
  const fields = [...getElement("values").querySelectorAll("[data-column]")];
  for (const field of fields) field.hidden = !field.dataset.column.toLowerCase().includes(searchText);
  if (searchText) getElement("other-values")?.setAttribute("open", "");
  getElement("no-match").hidden = fields.some((field) => !field.hidden);
});

getElement("pick").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = getElement("row");
  location.href = buildRowUrl(subject && field.value === field.defaultValue ? subject : field.value.trim());
});
getElement("row").addEventListener("input", async ({ target }) => {
  const searchText = target.value;
  const url = `labels?${new URLSearchParams({ like: searchText })}`;
  const labels = await sendRequest(url).then((response) => response.json(), () => []);
  if (searchText !== target.value) return;
  getElement("labels").replaceChildren(...labels.map((label) => new Option(label, label)));
});

// History navigation reloads the page, unless only the URL's fragment changed.
addEventListener("popstate", () => location.search === currentSearch || location.reload());
addEventListener("pageshow", ({ persisted }) => persisted && getElement("pick").reset());
setModelReplacedHandler(() => {
  isModelReplaced = true;
  if (!previewTimer) reloadPage(); // Otherwise wait for a pause in the typing.
});

// In one column the form is above the view, so collapse it when a stored row has just been opened.
if (subject && matchMedia("(max-width: 60rem)").matches) {
  for (const section of form.querySelectorAll(".card[open]")) section.open = Boolean(section.querySelector("[aria-invalid]"));
}
const focusedField = history.state?.focusedId && getElement(history.state.focusedId);
if (focusedField) {
  for (const section of form.querySelectorAll("details")) section.open ||= section.contains(focusedField);
  focusedField.focus();
  if (focusedField.type === "text") focusedField.selectionStart = focusedField.value.length;
}
if (subject) writeUrl(form.dataset.query, false); // Adds the fingerprint to a typed reference.
currentSearch = location.search;
updateDerivedElements();
loadPendingReasons();
if ([...form.querySelectorAll("[name]")].some(differsFromMarkup)) { // It was edited before this script loaded.
  requestedQueryString = null;
  finishEdit();
}
