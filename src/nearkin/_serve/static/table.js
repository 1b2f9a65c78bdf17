// Uploads a table of query rows, and downloads it with the predictions appended. The URL holds the options.
import { addFileListener, addModelId, getElement, sendRequest, setModelReplacedHandler } from "./common.js";

const form = getElement("options");
const outcome = getElement("outcome");
let hasFile = false;

const createParagraph = (textContent) => Object.assign(document.createElement("p"), { textContent });
const getOptions = () => new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
const saveOptions = () => history.replaceState(null, "", addModelId(`table?${getOptions()}`));

/** Predicts `file` with the form's options, and downloads the result unless `signal` is aborted first. */
async function predictFile(file, signal) {
  hasFile = true;
  URL.revokeObjectURL(outcome.querySelector("a")?.href ?? "");
  outcome.replaceChildren();
  getElement("drop").querySelector("strong").textContent = file.name;
  // A browser refuses to read a file that was saved again after it was chosen.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error(`${file.name} has changed or cannot be read. Choose it again.`);
  });
  const params = getOptions();
  params.set("name", file.name);
  const response = await sendRequest(`predictions?${params}`, { method: "POST", body: file, signal });
  const blob = await response.blob();
  signal.throwIfAborted();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
  link.textContent = `Download ${link.download} again`;
  outcome.replaceChildren(...JSON.parse(response.headers.get("X-Notes")).map(createParagraph), link);
  link.click();
}

addFileListener(predictFile, form);
form.addEventListener("change", saveOptions);
form.addEventListener("submit", (event) => event.preventDefault());
getElement("reload").addEventListener("click", () => location.reload());
setModelReplacedHandler(() => {
  saveOptions();
  // A reload would discard the file's result.
  if (hasFile) getElement("stale").hidden = false;
  else location.reload();
});
