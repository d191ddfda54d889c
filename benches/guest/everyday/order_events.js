const EventEmitter = require("events");
const util = require("util");

class Shop extends EventEmitter {}
const shop = new Shop();
shop.on("order", (order) => console.log(util.format("%s x%d", order.item, order.count)));
shop.once("order", (order) => console.log(util.inspect(order, { depth: 0 })));
shop.emit("order", { item: "tea", count: 2, address: { city: "Oslo" } });
shop.emit("order", { item: "jam", count: 1 });
