// Lists the text on a page that runs out of its card, has less contrast than
// WCAG's level AA asks, or shows a value that was never formatted.
(() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((v) => v / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const backgrounds = (element) => (element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : ["white"]);

  const flaws = [];
  if (document.documentElement.scrollWidth > innerWidth) flaws.push("the page scrolls sideways");
  if (matchMedia("(prefers-color-scheme: dark)").matches !== luminance(backgrounds(document.body)) < 0.5) flaws.push("the wrong scheme");
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const { data, parentElement: element } = texts.currentNode;
    if (/NaN|undefined|Infinity|\[object/.test(data)) flaws.push(`unformatted: ${data}`);
    if (!data.trim() || !element.checkVisibility()) continue;
    const edge = (element.closest(".card") ?? document.body).getBoundingClientRect().right;
    if (element.getBoundingClientRect().right > edge) flaws.push(`too wide: ${data}`);
    const style = getComputedStyle(element);
    const pair = [luminance(backgrounds(element)), luminance([element instanceof SVGElement ? style.fill : style.color])];
    if ((Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05) < 4.5) flaws.push(`too faint: ${data}`);
  }
  return flaws;
})();
