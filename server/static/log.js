/** The auditor's two lists: decisions, and the retained text of denials. */

import { createEscapedText } from "./escaping.js";
import { createVerdictList, summarizeReceipt } from "./explain.js";
import { fetchJson } from "./server.js";
import { createBadge, createButton, createElement, createErrorMessage, createParagraph, createReceiptDetails, createTable, formatTime } from "./views.js";

const PAGE_SIZE = 20;
const TIME_FILTERS = ["since", "until"];
const LABEL_TITLES = { "": "no label", allow: "should pass", deny: "rightly denied" };

const getDecision = (receipt) => receipt.decision ?? receipt.action?.toLowerCase() ?? "";

/** Returns the form's non-empty fields as [name, value] query parameters. */
function buildQuery(fields) {
  return Object.entries(fields)
    .map(([name, value]) => [name, value.trim()])
    .filter(([name, value]) => name && value)
    .map(([name, value]) => [name, TIME_FILTERS.includes(name) ? new Date(value).toISOString() : value]);
}

/** Fetches and renders one page. `cursors` has the `after` cursor of each page from the second up to this one. */
async function loadPage(path, query, signal, renderPage, cursors = []) {
  const parameters = new URLSearchParams([...query, ["limit", PAGE_SIZE]]);
  if (cursors.length) parameters.set("after", cursors.at(-1));
  const page = await fetchJson(`${path}?${parameters}`, { signal });
  const view = createElement("div", "", renderPage(page));
  const showPage = async (pageCursors) => {
    const nextView = await loadPage(path, query, signal, renderPage, pageCursors).catch(createErrorMessage);
    view.replaceWith(nextView);
  };
  if (cursors.length) view.append(createButton("Newer", () => showPage(cursors.slice(0, -1))));
  if (page.next) view.append(createButton("Older", () => showPage([...cursors, page.next])));
  return view;
}

async function loadReceipt(receiptId, signal) {
  const receipt = await fetchJson(`receipts/${encodeURIComponent(receiptId)}`, { signal });
  const heading = createParagraph(createBadge(getDecision(receipt)), `${receipt.host}, ${formatTime(receipt.created)}`);
  const details = Object.assign(createReceiptDetails(receipt), { open: true });
  return createElement("div", "receipt", heading, createVerdictList(receipt), details);
}

export async function loadDecisions({ fields: { id, ...filters }, signal }) {
  if (id.trim()) return [await loadReceipt(id.trim(), signal)];
  const receiptView = createElement("div", "");
  const showReceipt = async (receiptId) => {
    receiptView.replaceChildren(await loadReceipt(receiptId, signal).catch(createErrorMessage));
    receiptView.scrollIntoView({ block: "nearest" });
  };
  const titles = ["Time", "Decision", "Caller", "Subject", "Host", "Outcome", "Why", "Receipt"];
  const buildRow = (receipt) => [
    formatTime(receipt.created),
    getDecision(receipt),
    receipt.caller ?? "",
    createEscapedText(receipt.subject ?? ""),
    receipt.host,
    receipt.outcome,
    summarizeReceipt(receipt),
    createButton(receipt.id.slice(0, 8), () => showReceipt(receipt.id)),
  ];
  const renderPage = ({ receipts }) => (receipts.length ? createTable(titles, receipts.map(buildRow)) : createParagraph("No decision matches."));
  const query = [...buildQuery(filters), ["order", "newest"]];
  return [await loadPage("receipts", query, signal, renderPage), receiptView];
}

function createLabelSelector({ id, label }, signal) {
  const options = Object.entries(LABEL_TITLES).map(([value, title]) => new Option(title, value, false, value === (label ?? "")));
  const select = createElement("select", "", ...options);
  const status = createElement("span", "");
  select.ariaLabel = "Label";
  select.onchange = async () => {
    const request = fetchJson("kept/labels", { body: { id, label: select.value || null }, signal });
    status.replaceChildren(await request.then(() => " Saved.", createErrorMessage));
  };
  return createElement("span", "", select, status);
}

export async function loadRetainedTexts({ fields, signal }) {
  const titles = ["Time", "Host", "Judge", "Text", "Label"];
  const buildRow = (entry) => [
    formatTime(entry.created),
    entry.host,
    entry.name + (entry.enforced ? "" : " (shadow)"),
    entry.text,
    createLabelSelector(entry, signal),
  ];
  const emptyMessage = "No text matches. A host retains denied text only if keep_denied_days is set.";
  const renderPage = ({ texts }) => (texts.length ? createTable(titles, texts.map(buildRow)) : createParagraph(emptyMessage));
  return [await loadPage("kept", buildQuery(fields), signal, renderPage)];
}
