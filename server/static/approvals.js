/** The approvals page's entry point: keeps a card for each pending call. */

import { ApprovalCard, fetchApprovals } from "./approval_card.js";

const POLL_INTERVAL_MS = 2000;
const POLL_TIMEOUT_MS = 15_000;
const KEY_DELAY_MS = 300;
const KEY_MESSAGES = {
  unauthorized: "The server does not accept this key.",
  approver_only: "This key may not decide calls. It needs the role “approver”, or to be the audit key.",
};

const $ = (selector) => document.querySelector(selector);
const cardsById = new Map();
let abortController = new AbortController();
let pollTimer;

/** Assigning the same text again would make a screen reader repeat it. */
function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

function showCounts() {
  const cards = [...cardsById.values()];
  const pendingCount = cards.filter((card) => card.isPending).length;
  setText("#count", `${pendingCount} pending`);
  document.title = `${pendingCount ? `(${pendingCount}) ` : ""}Approvals`;
  $("#clear").disabled = !cards.some((card) => !card.isPending && card.element.isConnected);
}

function addCard(approval, signal) {
  if (signal.aborted || cardsById.has(approval.id)) return;
  const card = new ApprovalCard(approval, signal, showCounts);
  cardsById.set(approval.id, card);
  $("main").append(card.element);
}

async function refreshCards(signal) {
  const { approvals } = await fetchApprovals("", { signal: AbortSignal.any([signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]) });
  signal.throwIfAborted();
  approvals.forEach((approval) => addCard(approval, signal));
  showCounts();
  const pendingIds = new Set(approvals.map(({ id }) => id));
  const unlistedCards = [...cardsById.values()].filter(({ id }) => !pendingIds.has(id));
  await Promise.all(unlistedCards.map((card) => card.loadOutcome()));
}

/** Shows the approval whose id is the URL's fragment, also if it is already decided. */
async function showLinkedCard(signal) {
  const id = location.hash.slice(1);
  setText("#link-status", "");
  if (!id) return;
  try {
    addCard(await fetchApprovals(`/${encodeURIComponent(id)}`, { signal }), signal);
    showCounts();
    cardsById.get(id)?.element.focus();
  } catch (error) {
    if (!signal.aborted) setText("#link-status", `The linked call cannot be shown. ${error.message}`);
  }
}

async function pollApprovals(signal, hasConnected = false) {
  try {
    await refreshCards(signal);
    signal.throwIfAborted();
    setText("#status", "");
    if (!hasConnected) await showLinkedCard(signal);
    hasConnected = true;
  } catch (error) {
    if (signal.aborted) return;
    if (error.code in KEY_MESSAGES) {
      clearCards();
      setText("#status", KEY_MESSAGES[error.code]);
      return;
    }
    setText("#status", error.message);
    setText("#count", "not connected");
  }
  if (!signal.aborted) pollTimer = setTimeout(pollApprovals, POLL_INTERVAL_MS, signal, hasConnected);
}

function clearCards() {
  abortController.abort();
  clearTimeout(pollTimer);
  cardsById.clear();
  $("main").replaceChildren();
  showCounts();
  setText("#count", "not connected");
  setText("#link-status", "");
}

/** Clears the page and reconnects, so that nothing fetched with one key is shown under the next. */
function resetPage() {
  clearCards();
  abortController = new AbortController();
  const hasKey = $("#key").value.trim() !== "";
  setText("#status", hasKey ? "" : "Enter an approver's key or token, or the audit key.");
  if (hasKey) pollTimer = setTimeout(pollApprovals, KEY_DELAY_MS, abortController.signal);
}

$("#key").addEventListener("input", resetPage);
$("header form").addEventListener("submit", (event) => {
  event.preventDefault();
  resetPage();
});
$("#clear").addEventListener("click", () => {
  for (const card of cardsById.values()) {
    if (!card.isPending) card.element.remove();
  }
  showCounts();
  $("main").focus();
});
addEventListener("hashchange", () => $("#key").value && showLinkedCard(abortController.signal));
// The back-forward cache restores the page's content, but not the key.
addEventListener("pageshow", ({ persisted }) => persisted && resetPage());
resetPage();
