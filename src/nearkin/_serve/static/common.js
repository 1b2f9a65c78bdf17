// Shared helpers: the page's model ID, HTTP requests, field error display, focus handling and file selection.

export const getElement = (id) => document.getElementById(id);

const MODEL_POLL_INTERVAL_MS = 2000;
const modelId = document.body.dataset.model;
let modelReplacedHandler = () => location.reload();
let isModelReplaced = false;

/** Returns the relative `url` with its `model` parameter set to the ID of the model that this page was rendered from. */
export function addModelId(url) {
  if (!modelId) return url;
  const [, path, queryString, fragment] = url.match(/^([^?#]*)([^#]*)(.*)$/s);
  const params = new URLSearchParams(queryString);
  params.delete("model");
  params.append("model", modelId);
  return `${path}?${params}${fragment}`;
}

/** Sets the function that is called once, when the served file has been replaced. The default reloads the page. */
export function setModelReplacedHandler(handler) {
  modelReplacedHandler = handler;
}

function reportModelReplaced() {
  if (isModelReplaced) return;
  isModelReplaced = true;
  modelReplacedHandler();
}

/** Polls the served file's model ID until it changes. Stops at once if the server does not serve a file. */
async function pollModelId() {
  const fetchModelId = () => sendRequest("model-id").then((response) => response.json()).catch(() => modelId);
  const currentId = document.hidden ? modelId : await fetchModelId();
  if (currentId === modelId) setTimeout(pollModelId, MODEL_POLL_INTERVAL_MS);
  else if (currentId !== null) reportModelReplaced();
}

/** Whether the URL that opened this page named a model that has since been replaced. */
export const wasModelReplaced =
  Boolean(modelId) && (new URLSearchParams(location.search).get("model") || modelId) !== modelId;

if (modelId) {
  getElement("model-replaced").hidden = !wasModelReplaced;
  history.replaceState(history.state, "", addModelId(location.href));
  setTimeout(pollModelId, MODEL_POLL_INTERVAL_MS);
}

/** A failed request. `status` is 0 for a network failure. `fieldErrors` maps form field names to error messages. */
class RequestError extends Error {
  constructor(message, status = 0, fieldErrors = {}) {
    super(message);
    this.status = status;
    this.fieldErrors = fieldErrors;
  }
}

/** Fetches `url` for this page's model. Throws `RequestError` on a network failure or a non-2xx status. */
export async function sendRequest(url, options = {}) {
  const response = await fetch(addModelId(url), options).catch(() => {
    throw new RequestError("The server does not answer. Is `nearkin serve` still running?");
  });
  if (response.ok) return response;
  if (response.status === 409) reportModelReplaced();
  const body = await response.json().catch(() => ({ detail: "The server failed. Its terminal says why." }));
  throw new RequestError(body.detail, response.status, body.fields);
}

/** Shows each message of `error` in the element whose `data-for` is the field's name, and the overall message in the
 *  element whose `data-for` is `summaryName`. Clears all messages if `error` is undefined. */
export function showErrors(error, summaryName = "") {
  const messages = new Map(Object.entries(error?.fieldErrors ?? {}));
  const containers = [...document.querySelectorAll("[data-for]")];
  const matchedContainers = containers.filter((container) => messages.has(container.dataset.for));
  if (error) {
    const areAllMatched = matchedContainers.length && matchedContainers.length === messages.size;
    messages.set(summaryName, areAllMatched ? "Correct the marked field to go on." : error.message);
  }
  for (const container of containers) container.textContent = messages.get(container.dataset.for) ?? "";
  for (const container of matchedContainers) container.closest("details")?.setAttribute("open", "");
  for (const field of document.querySelectorAll("[name][aria-describedby]")) {
    field.setAttribute("aria-invalid", messages.has(field.name));
  }
}

/** Calls `updateDom`. If that removes the focused element, focuses the one with the same id, or `fallbackElement`. */
export function preserveFocus(updateDom, fallbackElement) {
  const focusedElement = document.activeElement;
  updateDom();
  if (!focusedElement.isConnected) (getElement(focusedElement.id) ?? fallbackElement)?.focus({ preventScroll: true });
}

/** Calls the async `uploadFile(file, signal)` with each selected or dropped file, and sets `aria-busy` until it settles.
 *  A change in `optionsForm` calls it again with the latest file. Each call aborts the `signal` of the one before,
 *  whose error is then not shown. */
export function addFileListener(uploadFile, optionsForm) {
  const dropZone = getElement("drop");
  const fileInput = getElement("file");
  let latestFile;
  let controller;
  async function handleFile(file) {
    if (!file) return;
    controller?.abort();
    controller = new AbortController();
    const { signal } = controller;
    latestFile = file;
    fileInput.value = ""; // Otherwise choosing the same file again would fire no event.
    dropZone.setAttribute("aria-busy", true);
    showErrors();
    await uploadFile(file, signal).catch((error) => signal.aborted || showErrors(error));
    if (!signal.aborted) dropZone.removeAttribute("aria-busy");
  }
  optionsForm?.addEventListener("change", () => handleFile(latestFile));
  fileInput.addEventListener("change", () => handleFile(fileInput.files[0]));
  handleFile(fileInput.files[0]); // A file may have been selected before this script loaded.
  for (const eventType of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(eventType, (event) => {
      event.preventDefault();
      dropZone.classList.toggle("over", eventType === "dragover");
      if (eventType === "drop") handleFile(event.dataTransfer.files[0]);
    });
  }
}
