// Draws in SVG. A shape takes its colour from a class of style.css.

import { html, svg } from "./dom.js";
import { rate } from "./format.js";

const colours = 10;
export const colourOf = (index) => `c${index % colours}`;

// band lays slices of {share, colour, title} clockwise from the top, in a box of 200.
function band(name, radius, width, slices) {
  const gap = slices.filter(({ share }) => share > 0).length > 1 ? 0.002 : 0;
  const circle = { r: radius, "stroke-width": width, pathLength: 1 };
  let end = 0;
  return svg("g", { class: name, transform: "rotate(-90)" },
    svg("circle", { ...circle, class: "track" }),
    slices.filter(({ share }) => share > 0).map(({ share, colour, title }) => {
      const start = end;
      end += share;
      const dash = { "stroke-dasharray": `${Math.max(share - gap, share / 2)} 2`, "stroke-dashoffset": -start };
      return svg("circle", { ...circle, ...dash, class: colour }, svg("title", {}, title));
    }));
}

export function ring(keys, requests, figure, caption) {
  return svg("svg", { class: "ring", viewBox: "-100 -100 200 200", role: "img", "aria-label": `${figure} ${caption}` },
    band("keys", 91, 16, keys),
    band("requests", 70, 16, requests),
    svg("text", { class: "figure", y: 5 }, figure),
    svg("text", { class: "caption", y: 25 }, caption));
}

// bar shows a value, with a tick where it would end if it were fair. Both are 0 to 1.
export function bar(colour, value, fair) {
  const at = (x) => `${100 * (x || 0)}%`;
  return svg("svg", { class: "bar", "aria-hidden": true },
    svg("rect", { class: "track", width: "100%", y: 3, height: 8, rx: 2 }),
    svg("rect", { class: colour, width: at(value), y: 3, height: 8, rx: 2 }),
    fair > 0 && svg("line", { x1: at(fair), x2: at(fair), y2: 14 }));
}

function roundUp(n) {
  const unit = 10 ** Math.floor(Math.log10(n));
  return unit * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= n);
}

// lines plots series of {colour, points: [{age, value}]}, filling the width as they grow.
export function lines(series) {
  const all = series.flatMap(({ points }) => points);
  const top = roundUp(all.reduce((most, { value }) => Math.max(most, value), 10));
  const span = all.reduce((most, { age }) => Math.max(most, age), 10);
  const place = ({ age, value }) => `${(100 - (100 * age) / span).toFixed(2)},${(100 - (100 * value) / top).toFixed(2)}`;
  return html("div.lines",
    html("div.scale", [top, top / 2, 0].map((n) => html("span", rate(n)))),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Requests a second by server" },
      svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      series.map(({ colour, points }) => svg("polyline", { class: colour, points: points.map(place).join(" ") }))),
    html("div.ages", html("span", `${Math.round(span)} s ago`), html("span", "requests/s by server"), html("span", "now")));
}
