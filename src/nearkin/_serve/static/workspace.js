// The start page's list of the server's jobs and tables.
import { getElement, sendRequest, showErrors } from "./common.js";
import { parseHtml, patchElement } from "./patch.js";

const POLL_INTERVAL_MS = 1000;
const list = getElement("workspace");
let pollTimer;
let latestRequestId = 0;

/** Updates the list, and keeps doing so while a job is running or the server is unreachable. */
export async function refreshWorkspace() {
  const requestId = ++latestRequestId;
  clearTimeout(pollTimer);
  const page = await sendRequest("workspace").then(parseHtml).catch(() => null);
  if (requestId !== latestRequestId) return;
  if (page) patchElement(list, page.getElementById("workspace"));
  if (!page || "running" in list.dataset) pollTimer = setTimeout(refreshWorkspace, POLL_INTERVAL_MS);
}

/** Expands the list if it has a running job other than `ownJobId`, which the user might think is lost. */
export function revealOtherJobs(ownJobId) {
  if (list.querySelector(`[data-running]:not([id="job-${CSS.escape(ownJobId ?? "")}"])`)) list.open = true;
}

list.addEventListener("click", async ({ target, detail: clickCount }) => {
  if ("download" in target.dataset) pollTimer = setTimeout(refreshWorkspace, POLL_INTERVAL_MS);
  const { delete: entryId, confirm: question } = target.dataset;
  if (!entryId || clickCount > 1 || (question && !confirm(question))) return;
  try {
    await sendRequest(`workspace/${entryId}`, { method: "DELETE" });
  } catch (error) {
    return showErrors(error);
  }
  const params = new URLSearchParams(location.search);
  if (params.get("table") === entryId) location.replace("start");
  else if ([params.get("model"), params.get("fit")].includes(entryId)) {
    for (const name of ["model", "fit"]) if (params.get(name) === entryId) params.delete(name);
    location.replace(`start?${params}`);
  } else refreshWorkspace();
});
addEventListener("focus", refreshWorkspace); // Another tab may have changed it.
if ("running" in list.dataset) refreshWorkspace();
