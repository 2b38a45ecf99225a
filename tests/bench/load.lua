-- Sends the whole requests of a file in turn. Each follows a line that gives its length.
-- Every MARK in a request is replaced by a number that no other request has, of the same length.
local MARK = "############"
local requests, turn, number = {}, 0, 0

function init(args)
  local file = io.open(args[1], "rb")
  number = tonumber(args[2])
  for length in file:lines() do
    local text, parts, start = file:read(tonumber(length)), {}, 1
    for at, after in text:gmatch("()" .. MARK .. "()") do
      parts[#parts + 1], start = text:sub(start, at - 1), after
    end
    parts[#parts + 1] = text:sub(start)
    requests[#requests + 1] = parts
  end
end

function request()
  turn, number = turn % #requests + 1, number + 1
  local parts = requests[turn]
  return #parts == 1 and parts[1] or table.concat(parts, string.format("%012d", number))
end

function done(summary, latency)
  io.write(string.format("RESULT %d %d %d %d %d\n", summary.requests, summary.errors.status, summary.duration,
    latency:percentile(50), latency:percentile(99)))
end
