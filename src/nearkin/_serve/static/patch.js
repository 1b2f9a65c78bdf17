// Updates elements in place, so that focus, uncommitted text and open drop-down lists survive a refresh.

/** Makes the children of `element` equal to those of `source`, reusing every node that has the same name and id. */
export function patchChildren(element, source) {
  const selectedValue = source.value;
  const nodes = [...element.childNodes];
  const sourceNodes = [...source.childNodes];
  sourceNodes.forEach((sourceNode, index) => {
    const node = nodes[index];
    if (!node) element.append(sourceNode);
    else if (node.isEqualNode(sourceNode)) return;
    else if (node instanceof Element && node.nodeName === sourceNode.nodeName && node.id === sourceNode.id) {
      patchElement(node, sourceNode);
    } else node.replaceWith(sourceNode);
  });
  for (const node of nodes.slice(sourceNodes.length)) node.remove();
  if (element instanceof HTMLSelectElement) element.value = selectedValue;
}

/** Makes `element` equal to `source`, except that an open `<details>` stays open. */
export function patchElement(element, source) {
  for (const name of element.getAttributeNames()) {
    if (name !== "open" && !source.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) element.setAttribute(name, value);
  patchChildren(element, source);
}

export const parseHtml = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
