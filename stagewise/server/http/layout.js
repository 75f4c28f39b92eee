// Lays a graph out from left to right, with a lane for each edge that passes a column.

const COLUMN_GAP = 40;
const ROW_GAP = 22;

// Each node has `width`, `height` and `from`, a list of earlier nodes; the last stands alone at
// the right. Gives each its `x` and `y`, and returns the size of it all and the edges' SVG paths.
export function layOut(nodes) {
  const columns = [];
  const place = (node, column) => {
    node.column = column;
    (columns[column] ??= []).push(node);
    return node;
  };
  // Edges from one node share their lanes.
  const reach = (node, column) => {
    while (node.column < column) {
      node = node.lane ??= place({ width: 0, height: 0, from: [node] }, node.column + 1);
    }
    return node;
  };
  for (const node of nodes) {
    const after = node.from.map((origin) => origin.column + 1);
    const least = node === nodes.at(-1) ? columns.length : Math.min(columns.length, 1);
    place(node, Math.max(least, ...after));
    node.from = node.from.map((origin) => reach(origin, node.column - 1));
  }

  const heightOf = (column) => column.reduce((sum, node) => sum + node.height + ROW_GAP, -ROW_GAP);
  const middle = (node) => node.y + node.height / 2;
  const pull = (node) => node.from.reduce((sum, origin) => sum + middle(origin), 0) / node.from.length;
  const height = Math.max(...columns.map(heightOf));
  const paths = [];
  let x = 0;
  for (const column of columns) {
    column.sort((a, b) => (pull(a) || 0) - (pull(b) || 0));
    const width = Math.max(...column.map((node) => node.width));
    let y = (height - heightOf(column)) / 2;
    for (const node of column) {
      Object.assign(node, { x, y, end: x + width });
      y += node.height + ROW_GAP;
      paths.push(...node.from.map((origin) => edge(origin, middle(origin), node, middle(node))));
    }
    x += width + COLUMN_GAP;
  }
  return { width: x - COLUMN_GAP, height, paths };
}

function edge(origin, startY, node, endY) {
  const isLane = node.width === 0;
  const bend = origin.end + COLUMN_GAP / 2 - 4;
  const curve = `C${bend} ${startY} ${bend} ${endY} ${node.x - 8} ${endY}`;
  const arrow = isLane ? "" : "m-6 -4l6 4l-6 4";
  return `M${origin.x + origin.width} ${startY}H${origin.end}${curve}H${node.x}${arrow}`;
}
