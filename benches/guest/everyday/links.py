import textwrap
from pprint import pprint
from urllib.parse import parse_qs, urlparse

url = urlparse("https://example.com/search?q=micro+vm&page=2&tag=a&tag=b")
pprint({"host": url.netloc, "query": parse_qs(url.query)}, width=40)
print(textwrap.fill("A link has a scheme, a host, a path and sometimes a query.", 24))
