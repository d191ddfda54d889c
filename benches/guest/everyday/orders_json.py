import json

text = '{"orders": [{"id": 1, "total": 19.5, "paid": true}, {"id": 2, "total": 5, "paid": false}]}'
orders = json.loads(text)["orders"]
summary = {"count": len(orders), "unpaid": [order["id"] for order in orders if not order["paid"]]}
print(json.dumps(summary, indent=2, sort_keys=True))
