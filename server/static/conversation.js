import { EXAMPLE_TOOLS, PendingApprovalView, loadDeniedCalls } from "./chat_tools.js";
import { createDecisionHeadline, createVerdictList } from "./explain.js";
import { fetchStream } from "./server.js";
import { createBadge, createElement, createErrorMessage, createParagraph, createReceiptDetails } from "./views.js";

const MAX_TOKENS = 256;

/** The chat section. Like any chat client, it sends all earlier turns with each request. */
export class Conversation {
  #turns = [];
  #abortController = new AbortController();

  constructor(section, onReply, isAuditor) {
    this.form = section.querySelector("form");
    this.turnList = section.querySelector("ol");
    this.hostSelect = section.querySelector("h2 select");
    this.onReply = onReply;
    this.isAuditor = isAuditor;
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#sendMessage();
    });
    this.form.addEventListener("input", () => this.updateForm());
    this.hostSelect.addEventListener("change", () => this.clearTurns());
    section.querySelector(".restart").addEventListener("click", () => this.clearTurns());
    section.querySelector(".example-tools").addEventListener("click", () => {
      this.form.elements.tools.value = JSON.stringify(EXAMPLE_TOOLS, null, 1);
      this.updateForm();
    });
  }

  clearTurns() {
    this.#abortController.abort();
    this.#turns = [];
    this.turnList.replaceChildren();
    this.form.ariaBusy = "false";
    this.updateForm();
  }

  updateForm() {
    const call = this.#findUnansweredCall();
    this.form.querySelector(".message-label").textContent = call ? `Result of ${call.function.name}` : "Message";
    try {
      this.form.elements.body.value = JSON.stringify(this.#buildRequest());
    } catch {
      this.form.elements.body.value = "";
    }
  }

  #findUnansweredCall() {
    const answeredIds = new Set(this.#turns.map(({ message }) => message.tool_call_id));
    const calls = this.#turns.flatMap(({ message }) => message.tool_calls ?? []);
    return calls.find(({ id }) => !answeredIds.has(id));
  }

  #buildNextMessage() {
    const call = this.#findUnansweredCall();
    const content = this.form.elements.message.value;
    return call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content };
  }

  #buildRequest() {
    const messages = [...this.#turns.map(({ message }) => message), this.#buildNextMessage()];
    const body = { model: this.hostSelect.value, messages, max_tokens: MAX_TOKENS, stream: true };
    const toolsJson = this.form.elements.tools.value.trim();
    const toolChoice = this.form.elements.tool_choice.value || undefined;
    try {
      return toolsJson ? { ...body, tools: JSON.parse(toolsJson), tool_choice: toolChoice } : body;
    } catch (error) {
      throw new Error(`The tools are not JSON: ${error.message}`);
    }
  }

  #buildHeaders() {
    const { condition, grant } = this.form.elements;
    const headers = [["X-Condition", condition.value.trim()], ["X-Grant", grant.value.trim()]];
    return Object.fromEntries(headers.filter(([, value]) => value));
  }

  #appendTurn(message) {
    const textElement = createElement("pre", "output", message.content);
    const listItem = createElement("li", message.role, createElement("b", "", message.role), textElement);
    const turn = { message, listItem, textElement };
    this.#turns.push(turn);
    this.turnList.append(listItem);
    return turn;
  }

  async #sendMessage() {
    if (this.form.ariaBusy === "true") return;
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;
    const previousTurnCount = this.#turns.length;
    this.turnList.querySelector(".error")?.remove();
    this.form.ariaBusy = "true";
    try {
      const body = this.#buildRequest();
      this.#appendTurn(body.messages.at(-1));
      if (!this.#findUnansweredCall()) await this.#streamReply(body, signal);
      if (!signal.aborted) {
        this.form.elements.message.value = "";
        this.form.elements.grant.value = "";
      }
    } catch (error) {
      if (signal.aborted) return;
      this.#turns.splice(previousTurnCount).forEach(({ listItem }) => listItem.remove());
      this.turnList.append(createElement("li", "error", createErrorMessage(error)));
    }
    this.form.ariaBusy = "false";
    this.updateForm();
    this.onReply();
  }

  async #streamReply(body, signal) {
    const requestTurn = this.#turns.at(-1);
    const { message, listItem, textElement } = this.#appendTurn({ role: "assistant", content: "" });
    const calls = [];
    const applyChunk = ({ choices }) => {
      const delta = choices?.[0]?.delta ?? {};
      message.content += delta.content ?? "";
      textElement.textContent = message.content;
      for (const { index, id, function: functionDelta } of delta.tool_calls ?? []) {
        calls[index] ??= { id, type: "function", function: { name: "", arguments: "" } };
        calls[index].function.name += functionDelta?.name ?? "";
        calls[index].function.arguments += functionDelta?.arguments ?? "";
      }
    };
    const pendingView = new PendingApprovalView();
    listItem.append(pendingView.element);
    if (this.isAuditor() && body.tools) await pendingView.watchCalls(body.model);
    const options = { body, headers: this.#buildHeaders(), signal };
    const stream = fetchStream("v1/chat/completions", options, applyChunk, () => pendingView.showWaiting());
    const lastChunk = await stream.finally(() => pendingView.close());
    if (signal.aborted) return;
    applyChunk(lastChunk);
    const { receipt } = lastChunk;
    if (calls.length) {
      message.tool_calls = calls;
      textElement.hidden = !message.content;
    }
    listItem.append(...calls.map(createCallElement));
    if (receipt.decision === "deny") addTurnBadge(requestTurn, "denied");
    receipt.dropped.forEach((index) => addTurnBadge(this.#turns[index], "dropped", "The model no longer reads this turn."));
    const verdictList = createVerdictList(receipt);
    listItem.append(createDecisionHeadline(receipt), verdictList, createReceiptDetails(receipt));
    if (!this.isAuditor()) return;
    verdictList.after(...(await loadDeniedCalls(receipt, signal).catch((error) => [createErrorMessage(error)])));
  }
}

function createCallElement(call) {
  return createElement("p", "call", createBadge("call"), `${call.function.name}(${call.function.arguments})`);
}

function addTurnBadge({ listItem }, label, description = "") {
  if (listItem.classList.contains(label)) return;
  listItem.classList.add(label);
  listItem.firstChild.after(" ", createBadge(label));
  if (description) listItem.append(createParagraph(description));
}
