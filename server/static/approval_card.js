/** One approval: its call, its warnings, and the form that decides it. */

import { createEscapedText, createJsonView, keepLargeNumbers } from "./escaping.js";
import { fetchJson } from "./server.js";
import { createBadge, createHeadline, createParagraph, formatTime } from "./views.js";

export const fetchApprovals = (path, options) => fetchJson(`approvals${path}`, { ...options, reviver: keepLargeNumbers });

const createWarning = (label, text) => createHeadline("warning", label, text);

/** Returns the elements that show the call of `approval`: its arguments, who made it, and any warnings. */
export function explainApprovalCall(approval) {
  const elements = [createJsonView(approval.args)];
  if (approval.over_limit) elements.push(createWarning("past a limit", "An approval lets this call exceed the limit."));
  if (approval.subject !== null) {
    const subject = createParagraph("For ", createEscapedText(JSON.stringify(approval.subject)), " ");
    if (!approval.subject_verified) subject.append(createBadge("unverified", "warning"), "The caller chose this name.");
    elements.push(subject);
  }
  const times = `Requested ${formatTime(approval.created)}, expires ${formatTime(approval.expires)}.`;
  elements.push(createParagraph("Caller ", createEscapedText(approval.caller), ` on host ${approval.host}. ${times}`));
  if (approval.own_call) elements.push(createWarning("your call", "Your key or token made this call, and cannot approve it."));
  return elements;
}

function explainDecision(approval, isOwnDecision) {
  const action = approval.status === "rejected" ? "rejected" : "approved";
  const headline = createParagraph(createBadge(action, action === "approved" ? "allow" : "deny"));
  if (isOwnDecision) {
    headline.append(`You ${action} this call.`);
  } else {
    const approver = createEscapedText(approval.approver_subject ?? approval.approver);
    headline.append(approver, ` has already ${action} this call, at ${formatTime(approval.decided)}.`);
  }
  return approval.note ? [headline, createParagraph("Note: ", createEscapedText(JSON.stringify(approval.note)))] : [headline];
}

/** The element is created once and never moved, so that a refresh loses neither the focus nor a note. */
export class ApprovalCard {
  isPending = true;
  #isSending = false;

  constructor(approval, signal, onEnd) {
    Object.assign(this, { id: approval.id, signal, onEnd });
    this.element = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.element.id = approval.id;
    this.form = this.element.querySelector("form");
    this.outcome = this.element.querySelector(".outcome");
    const heading = this.element.querySelector("h2");
    heading.id = `tool-${approval.id}`;
    heading.append(createEscapedText(approval.tool));
    heading.after(...explainApprovalCall(approval));
    this.element.setAttribute("aria-labelledby", heading.id);
    this.form.elements.approve.disabled = approval.own_call;
    this.form.elements.approve.addEventListener("click", () => this.#sendDecision(true));
    this.form.elements.reject.addEventListener("click", () => this.#sendDecision(false));
    if (approval.status !== "pending") this.#showOutcome(explainDecision(approval, false));
  }

  /** Shows who decided the approval, or that it no longer exists. */
  async loadOutcome() {
    if (this.#isSending || !this.isPending) return;
    let elements;
    try {
      const approval = await fetchApprovals(`/${this.id}`, { signal: this.signal });
      if (approval.status === "pending") return;
      elements = explainDecision(approval, false);
    } catch (error) {
      if (error.code !== "unknown_approval") throw error;
      elements = [createHeadline("", "expired", "This call has expired or was erased.")];
    }
    if (this.isPending && !this.#isSending) this.#showOutcome(elements);
  }

  async #sendDecision(approve) {
    if (this.#isSending) return;
    const errorElement = this.form.querySelector(".error");
    const body = { approve, note: this.form.elements.note.value.trim() || null };
    errorElement.textContent = "";
    this.#setSending(true);
    try {
      this.#showOutcome(explainDecision(await fetchApprovals(`/${this.id}`, { body, signal: this.signal }), true));
    } catch (error) {
      errorElement.textContent = error.message;
      this.#setSending(false);
      // If this request fails too, the message above stays, and the next refresh tries again.
      if (["already_decided", "unknown_approval"].includes(error.code)) await this.loadOutcome().catch(() => {});
    }
  }

  #setSending(isSending) {
    this.#isSending = isSending;
    this.form.ariaBusy = String(isSending);
  }

  #showOutcome(elements) {
    const hadFocus = this.form.contains(document.activeElement);
    // The card keeps its height, so that another call's buttons never move under the pointer.
    if (this.form.isConnected) this.outcome.style.height = `${this.form.getBoundingClientRect().height}px`;
    this.form.remove();
    this.outcome.append(...elements);
    this.isPending = false;
    if (hadFocus) this.outcome.focus({ preventScroll: true });
    this.onEnd();
  }
}
