// Uploads a table, refreshes its preview when a choice changes, starts the fit and polls its status.
// The URL holds the table's ID, the user's choices and the fit's ID. A choice stays there while its field is absent.
import { addFileListener, getElement, sendRequest, showErrors } from "./common.js";
import { setFitting, showProgress, waitForJob } from "./job.js";
import { parseHtml, patchChildren } from "./patch.js";
import { refreshWorkspace, revealOtherJobs } from "./workspace.js";

const params = new URLSearchParams(location.search);
const fieldset = getElement("choices");
let isUploading = false;
let pendingPreview = null;
let isPreviewStale = false;
let isCancelRequested = false;

const saveParams = () => history.replaceState(null, "", `start?${params}`);

/** Returns the choices that apply to `file`: this page's if it is another version of the same table, else none. */
function getInheritedChoices(file) {
  const isNewVersion = file.name === getElement("table-name")?.textContent;
  const choices = new URLSearchParams(isNewVersion || getElement("expired") ? params : "");
  // A range of cells could silently cut rows from a different file.
  for (const name of ["model", "fit", "cells"]) choices.delete(name);
  return choices;
}

addFileListener(async (file, signal) => {
  isUploading = true;
  try {
    const url = `upload?${new URLSearchParams({ name: file.name })}`;
    const response = await sendRequest(url, { method: "POST", body: file, signal });
    const choices = getInheritedChoices(file);
    choices.set("table", (await response.json()).id);
    location.assign(`start?${choices}`);
  } catch (error) {
    isUploading = signal.aborted; // A later file has taken over.
    if (error.status === 507) getElement("workspace").open = true;
    throw error;
  }
});

/** Renders the form for the latest choices, repeating the request if they change meanwhile. */
async function refreshPreview() {
  fieldset.setAttribute("aria-busy", true);
  try {
    let page;
    while (isPreviewStale) {
      isPreviewStale = false;
      page = await parseHtml(await sendRequest(`start?${params}`));
    }
    if (!page.getElementById("choices")) return location.reload(); // The table has expired.
    patchChildren(fieldset, page.getElementById("choices"));
    refreshWorkspace();
  } catch (error) {
    getElement("problem-fit").textContent = `The preview is out of date. ${error.message}`;
  } finally {
    pendingPreview = null;
    fieldset.removeAttribute("aria-busy");
  }
}

function recordChoice({ target: field }) {
  if (!field.name || params.get(field.name) === field.value) return;
  params.set(field.name, field.value);
  params.delete("fit");
  saveParams();
  getElement("result").hidden = true;
  getElement("problem-fit").textContent = "";
  isPreviewStale = true;
  pendingPreview ??= refreshPreview();
}

/** Shows the fit's progress until it ends. Opens its model, unless it had already ended when this page was loaded. */
async function watchFit(jobId, wasRunning) {
  const status = await waitForJob(jobId);
  if (status.state !== "done") return refreshWorkspace();
  Object.assign(getElement("result"), { href: `about?model=${jobId}`, hidden: false });
  if ((wasRunning || status.wasRunning) && !isUploading) location.assign(getElement("result").href);
}

async function startFit() {
  isCancelRequested = false;
  params.delete("fit");
  getElement("result").hidden = true;
  getElement("problem-fit").textContent = "";
  showProgress("Checking the choices");
  setFitting(true);
  await pendingPreview; // It would otherwise clear the errors of this request.
  try {
    params.set("fit", (await (await sendRequest(`fit?${params}`, { method: "POST" })).json()).id);
  } catch (error) {
    setFitting(false);
    if (error.status === 410) return location.reload();
    if (error.status === 422) showErrors(error, "fit");
    else getElement("problem-fit").textContent = error.message;
    (document.querySelector("[aria-invalid=true]") ?? getElement("fit")).focus();
    await refreshWorkspace(); // If only the response was lost, the fit is running.
    return revealOtherJobs();
  }
  saveParams();
  refreshWorkspace();
  if (isCancelRequested) cancelFit();
  await watchFit(params.get("fit"), true);
}

/** Cancels the fit, or defers that until the server has returned its ID. */
async function cancelFit() {
  isCancelRequested = !params.has("fit");
  if (isCancelRequested) return;
  await sendRequest(`jobs/${params.get("fit")}/cancel`, { method: "POST" }).catch((error) => {
    getElement("problem-fit").textContent = `The fit was not cancelled. ${error.message}`;
  });
}

// A page restored from the back/forward cache has stale job states.
addEventListener("pageshow", (event) => event.persisted && location.reload());
revealOtherJobs(params.get("fit"));

if (fieldset) {
  fieldset.addEventListener("change", recordChoice);
  fieldset.addEventListener("keydown", (event) => event.key === "Enter" && event.target.matches("input") && recordChoice(event));
  getElement("plan").addEventListener("submit", (event) => event.preventDefault());
  getElement("fit").addEventListener("click", startFit);
  getElement("cancel").addEventListener("click", cancelFit);
  if (params.has("fit")) watchFit(encodeURIComponent(params.get("fit")), false);
  else setFitting(false);
}
