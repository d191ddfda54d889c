import sqlite3

database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE staff (name TEXT, team TEXT, pay INTEGER)")
rows = [("Ana", "web", 70), ("Bo", "web", 64), ("Cy", "data", 81)]
database.executemany("INSERT INTO staff VALUES (?, ?, ?)", rows)
for row in database.execute("SELECT team, AVG(pay) FROM staff GROUP BY team ORDER BY team"):
    print(row)
database.close()
