const crypto = require("crypto");

console.log(crypto.createHash("sha256").update("hello").digest("hex"));
console.log(crypto.createHmac("sha1", "key").update("hello").digest("base64"));
console.log(crypto.randomUUID().length);
