// Builds elements. A string child becomes a text node, so no text is ever parsed as HTML.

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function copyButton(getText) {
  const button = element("button", { className: "quiet" }, ["Copy"]);
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Browsers hide the clipboard API over plain HTTP, which is how a phone reaches a server on the local network.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
