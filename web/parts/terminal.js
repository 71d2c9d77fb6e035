// A log's bytes as a terminal would leave them: colours, `\r`, and the cursor moves of progress bars.

const MAX_ROW = 4000;
/** How far up a cursor can go. */
const SCREEN_ROWS = 60;
const ESCAPE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])/y;
const UNFINISHED_ESCAPE = /\x1b(?:\[[0-?]{0,60}|\][^\x07\x1b]{0,500}\x1b?|[ -/]{0,4})$/y;
const PLAIN = Object.freeze({});

/** @typedef {{offset: number, text: string[], styles: object[], isChanged: boolean}} Row `offset` is its first byte's */

export class Terminal {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #held = "";
  #style = PLAIN;
  #up = 0;
  #column = 0;

  constructor(offset) {
    /** Where the next byte is in the log. */
    this.end = offset;
    /** @type {Row[]} */
    this.rows = [];
    this.#addRow(offset);
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    for (let at = 0; at < bytes.length; ) {
      // In short pieces, so that each row knows where it begins.
      const piece = bytes.subarray(at, at + 1024);
      const length = piece.indexOf(10) + 1 || piece.length;
      at += length;
      this.#interpret(
        this.#held + this.#decoder.decode(piece.subarray(0, length), { stream: true }),
        this.end + length,
      );
      this.end += length;
    }
  }

  #interpret(text, nextOffset) {
    this.#held = "";
    for (let at = 0; at < text.length; ) {
      const character = String.fromCodePoint(text.codePointAt(at));
      if (character === "\x1b") {
        ESCAPE.lastIndex = UNFINISHED_ESCAPE.lastIndex = at;
        const match = ESCAPE.exec(text);
        if (!match && !text.endsWith("\n") && UNFINISHED_ESCAPE.test(text)) return void (this.#held = text.slice(at));
        if (match?.[2]) this.#obey(match[2], match[1].split(/[;:]/).map(Number));
        at += match ? match[0].length : 1;
        continue;
      }
      at += character.length;
      if (character === "\n") this.#nextRow(nextOffset);
      else if (character === "\r") this.#column = 0;
      else if (character === "\b") this.#column = Math.max(0, this.#column - 1);
      else if (character >= " " || character === "\t") this.#put(character);
    }
  }

  get #row() {
    const row = this.rows[this.rows.length - 1 - this.#up];
    row.isChanged = true;
    return row;
  }

  #addRow(offset) {
    this.rows.push({ offset, text: [], styles: [], isChanged: true });
  }

  #nextRow(offset) {
    this.#column = 0;
    if (this.#up > 0) this.#up -= 1;
    else this.#addRow(offset);
  }

  #put(character) {
    if (this.#column >= MAX_ROW) this.#nextRow(this.end);
    const { text, styles } = this.#row;
    while (text.length < this.#column) text.push(" "), styles.push(PLAIN);
    [text[this.#column], styles[this.#column]] = [character, this.#style];
    this.#column += 1;
  }

  #obey(command, numbers) {
    const count = numbers[0] || 1;
    const column = { C: this.#column + count, D: this.#column - count, G: count - 1, F: 0 }[command] ?? this.#column;
    this.#column = Math.max(0, Math.min(column, MAX_ROW));
    if (command === "m") this.#style = restyled(this.#style, numbers);
    if (command === "A" || command === "F") this.#up = Math.min(this.#up + count, SCREEN_ROWS, this.rows.length - 1);
    if (command === "B") this.#up = Math.max(0, this.#up - count);
    if (command === "K") {
      const { text, styles } = this.#row;
      if (numbers[0] === 1) text.fill(" ", 0, this.#column + 1);
      else text.length = styles.length = Math.min(text.length, numbers[0] === 2 ? 0 : this.#column);
    }
  }
}

const EFFECTS = {
  1: { "font-weight": "bold" },
  2: { opacity: "0.7" },
  3: { "font-style": "italic" },
  4: { "text-decoration": "underline" },
  22: { "font-weight": "", opacity: "" },
  23: { "font-style": "" },
  24: { "text-decoration": "" },
  39: { color: "" },
  49: { "background-color": "" },
};

/** As CSS properties. Each colour is made from numbers alone. */
function restyled(style, numbers) {
  while (numbers.length) {
    const code = numbers.shift();
    const [group, digit] = [Math.floor(code / 10), code % 10];
    const property = { 3: "color", 9: "color", 4: "background-color", 10: "background-color" }[group];
    if (code === 0) style = PLAIN;
    else if (code in EFFECTS) style = { ...style, ...EFFECTS[code] };
    else if (property && digit < 8) style = { ...style, [property]: indexed(digit + (group > 4 ? 8 : 0)) };
    else if (property && digit === 8)
      style = {
        ...style,
        [property]: numbers.shift() === 5 ? indexed(numbers.shift()) : `rgb(${numbers.splice(0, 3)})`,
      };
  }
  return style;
}

function indexed(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + (index - 232) * 10)})`;
  return `rgb(${[36, 6, 1].map((size) => Math.floor((index - 16) / size) % 6).map((level) => level && 55 + level * 40)})`;
}

/** A row as stretches of one style, with `sought` marked. @param {Row} row */
export function stretches({ text, styles }, sought) {
  const isMarked = new Array(text.length).fill(false);
  const [lower, wanted] = [text, [...sought]].map((characters) => characters.map((it) => it.toLowerCase()));
  for (let at = 0; wanted.length > 0 && at + wanted.length <= lower.length; at++) {
    if (wanted.every((character, index) => lower[at + index] === character))
      isMarked.fill(true, at, at + wanted.length);
  }
  const all = [];
  text.forEach((character, at) => {
    const last = all.at(-1);
    if (last?.style === styles[at] && last.isMarked === isMarked[at]) last.text += character;
    else all.push({ text: character, style: styles[at], isPlain: styles[at] === PLAIN, isMarked: isMarked[at] });
  });
  return all;
}
