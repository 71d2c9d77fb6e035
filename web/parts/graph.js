// Laying out a pipeline from left to right, and drawing its edges.

import { h } from "../core/dom.js";

export const NODE_WIDTH = 210;
const [MARGIN, COLUMN_GAP, ROW_GAP] = [16, 64, 18];

/**
 * Each node comes to the right of those that it needs, and near their height.
 * @param {{id: string, needs: string[], height: number}[]} nodes
 * @returns {Map<string, {x: number, y: number}>}
 */
export function layOut(nodes) {
  const [byId, depths, places] = [new Map(nodes.map((node) => [node.id, node])), new Map(), new Map()];
  const depth = (id) => {
    if (!depths.has(id)) {
      // A file that somebody opens may have a cycle.
      depths.set(id, 0);
      depths.set(
        id,
        Math.max(
          0,
          ...byId
            .get(id)
            .needs.filter((need) => byId.has(need))
            .map((need) => depth(need) + 1),
        ),
      );
    }
    return depths.get(id);
  };
  const wantedY = ({ needs }) => {
    const heights = needs.filter((need) => places.has(need)).map((need) => places.get(need).y);
    return heights.length ? heights.reduce((a, b) => a + b) / heights.length : MARGIN;
  };
  const columns = Map.groupBy(nodes, ({ id }) => depth(id));
  /** By column, the heights at which an edge passes through it. */
  const passing = (column) =>
    nodes
      .filter(({ id }) => depth(id) > column)
      .flatMap(({ needs }) => needs)
      .filter((need) => places.has(need) && depth(need) < column)
      .map((need) => places.get(need).y + byId.get(need).height);
  for (const column of [...columns.keys()].sort((a, b) => a - b)) {
    let free = Math.max(MARGIN, ...passing(column).map((y) => y + ROW_GAP));
    for (const node of columns.get(column).sort((a, b) => wantedY(a) - wantedY(b))) {
      const y = Math.max(free, wantedY(node));
      places.set(node.id, { x: MARGIN + column * (NODE_WIDTH + COLUMN_GAP), y });
      free = y + node.height + ROW_GAP;
    }
  }
  return places;
}

/** It runs level until it is near its end, which `layOut` leaves room for. */
export function edge([fromX, fromY], [toX, toY], props = {}) {
  const turn = Math.max(fromX, toX - COLUMN_GAP);
  return h("path", {
    d: `M${fromX},${fromY}H${turn}C${turn + COLUMN_GAP / 2},${fromY} ${toX - COLUMN_GAP / 2},${toY} ${toX},${toY}`,
    ...props,
  });
}

export const at = ({ x, y }) => ({ left: `${x}px`, top: `${y}px`, width: `${NODE_WIDTH}px` });

export function extent(nodes, places) {
  const far = (reach) => `${Math.max(0, ...nodes.map((node) => reach(places.get(node.id), node))) + MARGIN}px`;
  return { width: far(({ x }) => x + NODE_WIDTH), height: far(({ y }, { height }) => y + height) };
}
