const people = [
  { name: "Ana", team: "web", age: 31 },
  { name: "Bo", team: "data", age: 25 },
  { name: "Cy", team: "web", age: 42 },
];
const teams = people.reduce((groups, { name, team }) => {
  (groups[team] ??= []).push(name);
  return groups;
}, {});
console.log(teams);
console.log(JSON.stringify(people.filter(({ age }) => age > 30).map(({ name }) => name)));
