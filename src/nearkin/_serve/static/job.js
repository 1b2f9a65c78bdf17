// The progress display of a form that starts a job: a fit or a forecast.
import { getElement, sendRequest } from "./common.js";

const POLL_INTERVAL_MS = 300;
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Locks the form and shows the progress bar if `isFitting`, and otherwise unlocks it and shows the Fit button. */
export function setFitting(isFitting) {
  const hadFocus = getElement("actions").contains(document.activeElement);
  getElement("choices").disabled = getElement("fit").disabled = getElement("idle").hidden = isFitting;
  getElement("fitting").hidden = !isFitting;
  if (hadFocus) getElement(isFitting ? "cancel" : "fit").focus();
}

export function showProgress(text, completedFraction = null) {
  if (getElement("step").textContent !== text) getElement("step").textContent = text;
  if (completedFraction === null) getElement("progress").removeAttribute("value");
  else getElement("progress").value = completedFraction;
}

/** Returns the status of the job `jobId`. While the server is unreachable, the job is assumed to be running. */
async function fetchJobStatus(jobId) {
  try {
    return await (await sendRequest(`jobs/${jobId}`)).json();
  } catch (error) {
    if (error.status >= 400 && error.status < 500) return { state: "failed", text: error.message };
    return { state: "running", text: "The server does not answer. Trying again…" };
  }
}

/** Shows the job's progress until it ends, and then any error. Returns its final state, and whether it was seen running. */
export async function waitForJob(jobId) {
  let wasRunning = false;
  let status;
  while ((status = await fetchJobStatus(jobId)).state === "running") {
    if (getElement("fitting").hidden) setFitting(true);
    wasRunning = true;
    showProgress(status.text, status.completed_fraction);
    await sleep(POLL_INTERVAL_MS);
  }
  setFitting(false);
  getElement("problem-fit").textContent = status.state === "failed" ? status.text : "";
  return { state: status.state, wasRunning };
}
