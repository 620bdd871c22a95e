// Keeping labels off each other. A rectangle is { left, top, width, height }.
const intersects = (a, b) =>
  a.left < b.left + b.width && b.left < a.left + a.width && a.top < b.top + b.height && b.top < a.top + a.height;

// Returns the first of `candidates` that intersects none of `occupied`, and adds it to those. Undefined if all do.
export function reserveRectangle(occupied, candidates) {
  const rectangle = candidates.find((candidate) => !occupied.some((other) => intersects(candidate, other)));
  if (rectangle) occupied.push(rectangle);
  return rectangle;
}
