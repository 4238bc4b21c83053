// Talking to `calitune label`. An answer is a list of labels, or null where there is none.

const token = new URLSearchParams(location.search).get("token");

export function address(path, query = {}) {
  return `${path}?${new URLSearchParams({ ...query, token })}`;
}

export async function ask(path, body) {
  const response = await fetch(address(path), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    keepalive: true, // outlives a tab that is closed
  }).catch(() => {
    throw new Error("calitune label is not running. Start it again, and open its new address.");
  });
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) {
    throw new Error(typeof reply.detail === "string" ? reply.detail : response.statusText);
  }
  return reply;
}

/**
 * The project as the server last told it, with the changes that are on their way there.
 *
 * A change is {id, before, after, checked}. The server refuses one whose `before` is out of date,
 * so a tab never overwrites another's answer unasked. What is not saved is taken back.
 */
export class Project {
  state = null;
  answers = new Map();
  queue = [];
  failures = new Map(); // from an image's id to the reason why its answer is not saved
  warnings = []; // {text}, and perhaps the function `restore`
  #outdated = new Map(); // what this tab held before another tab or an editor changed an answer
  #sent = Promise.resolve();

  /** `onLoss` gets the changes that would restore answers which have gone from the file. */
  constructor(onChange, onLoss) {
    this.onLoss = onLoss;
    this.onChange = onChange;
    addEventListener("pagehide", () => this.queue.length && ask("answers", this.queue));
  }

  answer(id) {
    const change = this.queue.findLast((each) => each.id === id);
    return change ? change.after : (this.answers.get(id) ?? null);
  }

  /** A change starts from this. So the first one to another's answer is refused, with the reason. */
  before(id) {
    const before = this.#outdated.has(id) ? this.#outdated.get(id) : this.answer(id);
    this.#outdated.delete(id);
    return before;
  }

  isChecked(id) {
    return this.queue.findLast((each) => each.id === id)?.checked ?? this.state.checked.includes(id);
  }

  save(changes) {
    changes.forEach(({ id }) => this.failures.delete(id));
    this.queue.push(...changes);
    this.refresh().catch(() => {}); // the reason is in `failures`
  }

  /** One request at a time, so that changes arrive in order. */
  refresh() {
    const send = () => this.#send();
    this.#sent = this.#sent.then(send, send);
    return this.#sent;
  }

  async #send() {
    const changes = [...this.queue];
    try {
      const state = await ask("answers", changes);
      if (this.state) this.#noteOthersAnswers(state.answers, changes);
      this.state = state;
      this.#replaceAnswers(new Map(Object.entries(this.state.answers)), changes);
      Object.entries(this.state.refused).forEach(([id, why]) => this.failures.set(id, why));
      this.warnings.push(...this.state.warnings.map((text) => ({ text })));
    } catch (error) {
      changes.forEach(({ id }) => this.failures.set(id, error.message));
      throw error;
    } finally {
      this.queue.splice(0, changes.length);
      this.onChange();
    }
  }

  #noteOthersAnswers(answers, changes) {
    const own = new Set(changes.map(({ id }) => id));
    for (const [id, now] of Object.entries(answers)) {
      const held = this.answers.get(id) ?? null;
      const isChanged = JSON.stringify(now) !== JSON.stringify(held);
      if (isChanged && !own.has(id) && !this.#outdated.has(id)) this.#outdated.set(id, held);
    }
  }

  /** An editor that saves an old copy of corrections.csv drops the answers given since. */
  #replaceAnswers(answers, changes) {
    const isLost = (id) => !answers.has(id) && !changes.some((change) => change.id === id);
    const lost = [...this.answers].filter(([id]) => isLost(id));
    this.answers = answers;
    if (lost.length) this.onLoss(lost.map(([id, after]) => ({ id, before: null, after })));
  }
}
