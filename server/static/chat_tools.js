/** The chat's tools: the examples that it offers, and the calls that a reply does not contain. */

import { explainApprovalCall, fetchApprovals } from "./approval_card.js";
import { createEscapedText, createJsonView, keepLargeNumbers } from "./escaping.js";
import { fetchJson } from "./server.js";
import { createBadge, createElement, createHeadline, createLink, createParagraph } from "./views.js";

const POLL_INTERVAL_MS = 1000;
const MAX_RETAINED_CALLS = 100;

function buildTool(name, description, typesByArgument) {
  const properties = Object.fromEntries(Object.entries(typesByArgument).map(([argument, type]) => [argument, { type }]));
  const parameters = { type: "object", properties, required: Object.keys(properties) };
  return { type: "function", function: { name, description, parameters } };
}

export const EXAMPLE_TOOLS = [
  buildTool("find_order", "Look up an order.", { order: "string" }),
  buildTool("refund", "Refund an amount to a customer.", { customer: "string", amount: "number" }),
  buildTool("send_mail", "Send an email.", { to: "string", subject: "string", body: "string" }),
];

/** Shows that a reply waits for a person. An auditor also sees the calls. */
export class PendingApprovalView {
  element = createElement("div", "pending");
  #abortController = new AbortController();
  #shownIds = "";

  /** The server sends keep-alive comments only while a reply waits for a person. */
  showWaiting() {
    if (this.element.hasChildNodes()) return;
    const headline = createHeadline("warning", "pending approval", "The reply waits for a person to decide a tool call. ");
    headline.append(createLink("Open the approvals page", "approvals.html"));
    this.element.append(headline);
  }

  /**
   * Polls until `close` for the pending calls that this key makes on `host`. Await it before the request is sent.
   * It does not wait for `showWaiting`, because a host with on_denial = "error" may send no comment.
   */
  async watchCalls(host) {
    const { signal } = this.#abortController;
    const fetchOwnCalls = async () => {
      // The reply's own request reports a server that has gone.
      const { approvals } = await fetchApprovals("", { signal }).catch(() => ({ approvals: [] }));
      return approvals.filter((approval) => approval.own_call && approval.host === host);
    };
    const earlierIds = new Set((await fetchOwnCalls()).map(({ id }) => id));
    const pollCalls = async () => {
      if (signal.aborted) return;
      const calls = await fetchOwnCalls();
      const newCalls = calls.filter(({ id }) => !earlierIds.has(id));
      if (newCalls.length) this.showWaiting();
      // A call that is identical to an earlier one shares its approval.
      if (this.element.hasChildNodes()) this.#showCalls(newCalls.length ? newCalls : calls);
      setTimeout(pollCalls, POLL_INTERVAL_MS);
    };
    setTimeout(pollCalls, POLL_INTERVAL_MS);
  }

  close() {
    this.#abortController.abort();
    this.element.remove();
  }

  #showCalls(approvals) {
    const ids = approvals.map(({ id }) => id).join();
    if (ids === this.#shownIds) return;
    this.#shownIds = ids;
    const calls = approvals.flatMap((approval) => [
      createElement("p", "call", createEscapedText(approval.tool)),
      ...explainApprovalCall(approval),
      createParagraph(approval.over_limit ? "The call exceeds one of its tool's limits." : "The tool's allow is false, and its require_approval is true."),
    ]);
    this.element.replaceChildren(this.element.firstChild, ...calls);
  }
}

function explainRetainedCall({ text, tool }) {
  const heading = createElement("p", "withheld-call", createBadge("not run", "deny"), createEscapedText(tool ?? ""));
  try {
    const { arguments: callArguments, raw_text: rawText } = JSON.parse(text, keepLargeNumbers);
    return [heading, createJsonView(rawText || (callArguments ?? text))];
  } catch {
    return [heading, createJsonView(text)]; // A malformed call is retained as the model wrote it.
  }
}

/** Returns the elements that show an auditor the denied calls of `receipt`, which only the retained text has. */
export async function loadDeniedCalls(receipt, signal) {
  if (!receipt.verdicts.some(({ at, allow, enforced }) => at === "tool_call" && enforced && !allow)) return [];
  const query = new URLSearchParams({ kind: "denied_call", host: receipt.host, since: receipt.created, limit: MAX_RETAINED_CALLS });
  const { texts } = await fetchJson(`kept?${query}`, { signal });
  const calls = texts.filter(({ id, enforced }) => enforced && id.startsWith(`${receipt.id}-`));
  if (!calls.length) return [createParagraph("To see a denied call here, set keep_denied_days on this host.")];
  return calls.sort((first, second) => first.id.localeCompare(second.id, "en", { numeric: true })).flatMap(explainRetainedCall);
}
