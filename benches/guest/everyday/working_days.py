from datetime import date, datetime, timedelta

start = datetime.strptime("2024-02-26 09:30", "%Y-%m-%d %H:%M")
days = [start + timedelta(days=offset) for offset in range(14)]
print(sum(day.weekday() < 5 for day in days))
print(days[-1].strftime("%A, %d %B %Y"))
print((date(2025, 1, 1) - start.date()).days)
