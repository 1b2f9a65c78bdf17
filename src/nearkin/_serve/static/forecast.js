// Starts a forecast's job, shows its progress and opens its result. The URL holds the choices and the job's ID.
import { getElement, sendRequest, showErrors } from "./common.js";
import { setFitting, showProgress, waitForJob } from "./job.js";

const form = getElement("plan");
let jobId = new URLSearchParams(location.search).get("fit");
let pendingStart = null;

const readChoices = () => new URLSearchParams([...new FormData(form)].filter(([, value]) => value));

/** Shows the job's progress until it ends. Opens its result, unless it had already ended when this page was loaded. */
async function watchJob(wasStartedHere) {
  const { state, wasRunning } = await waitForJob(encodeURIComponent(jobId));
  if (state !== "done") return;
  Object.assign(getElement("result"), { href: `forecast-result?${new URLSearchParams({ job: jobId })}`, hidden: false });
  if (wasStartedHere || wasRunning) location.assign(getElement("result").href);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const choices = readChoices();
  showErrors();
  getElement("result").hidden = true;
  showProgress("Checking the choices");
  setFitting(true);
  try {
    pendingStart = sendRequest(`forecast?${choices}`, { method: "POST" }).then((response) => response.json());
    jobId = (await pendingStart).id;
  } catch (error) {
    setFitting(false);
    return showErrors(error, "fit");
  }
  history.replaceState(null, "", `forecast?${choices}&fit=${jobId}`);
  await watchJob(true);
});

form.addEventListener("change", ({ target }) => {
  getElement("result").hidden = true;
  history.replaceState(null, "", `forecast?${readChoices()}`);
  if (target.closest("#reading")) location.reload(); // The columns may differ.
});

getElement("cancel").addEventListener("click", async () => {
  try {
    await pendingStart;
    await sendRequest(`jobs/${encodeURIComponent(jobId)}/cancel`, { method: "POST" });
  } catch (error) {
    showErrors(error, "fit");
  }
});

if (jobId) watchJob(false);
else setFitting(false);
