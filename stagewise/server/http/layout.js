// Lays a graph out from left to right. An edge gets a waypoint in each column that it passes.

const COLUMN_GAP = 40;
const ROW_GAP = 22;

const isBox = (node) => node.width > 0;
const middle = (node) => node.y + node.height / 2;

// Each node has `width`, `height` and `from`, a list of earlier nodes; the last stands alone at
// the right. Gives each its `x` and `y`, and returns the size of it all and the edges' SVG paths.
export function layOut(nodes) {
  const columns = [];
  const place = (node, column) => {
    node.column = column;
    (columns[column] ??= []).push(node);
    return node;
  };
  // Edges from one node share their waypoints.
  const reach = (node, column) => {
    while (node.column < column) {
      node = node.waypoint ??= place({ width: 0, height: 0, from: [node] }, node.column + 1);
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
  const pull = (node) => node.from.reduce((sum, origin) => sum + middle(origin), 0) / node.from.length;
  // Waypoints give way to the other nodes, so that a chain stays level.
  const rise = (column) => {
    const [first, last] = [column.findIndex(isBox), column.findLastIndex(isBox)];
    return first * ROW_GAP + heightOf(column.slice(first, last + 1)) / 2;
  };
  let x = 0;
  for (const column of columns) {
    column.sort((a, b) => (pull(a) || 0) - (pull(b) || 0));
    const width = Math.max(...column.map((node) => node.width));
    let y = -rise(column);
    for (const node of column) {
      Object.assign(node, { x, y, end: x + width });
      y += node.height + ROW_GAP;
    }
    x += width + COLUMN_GAP;
  }

  const all = columns.flat();
  const top = Math.min(...all.map((node) => node.y));
  for (const node of all) node.y -= top;
  const height = Math.max(...all.map((node) => node.y + node.height));
  const paths = all.flatMap((node) => node.from.map((origin) => edge(origin, node)));
  return { width: x - COLUMN_GAP, height, paths };
}

function edge(origin, node) {
  const [startY, endY] = [middle(origin), middle(node)];
  const bend = origin.end + COLUMN_GAP / 2 - 4;
  const curve = `C${bend} ${startY} ${bend} ${endY} ${node.x - 8} ${endY}`;
  const arrow = isBox(node) ? "m-6 -4l6 4l-6 4" : "";
  return `M${origin.x + origin.width} ${startY}H${origin.end}${curve}H${node.x}${arrow}`;
}
