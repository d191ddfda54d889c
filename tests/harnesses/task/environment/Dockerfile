FROM debian:essential
WORKDIR /app
COPY numbers.txt .
RUN sort -n numbers.txt >sorted.txt
ENV ANSWER_FILE=/app/answer.txt
