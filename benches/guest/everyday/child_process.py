import subprocess

result = subprocess.run(["sort", "-r"], input="a\nc\nb\n", capture_output=True, text=True)
print(result.returncode, result.stdout.split())
